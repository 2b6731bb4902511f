"""Our text encoder against transformers' own."""

from dataclasses import asdict

import pytest
import torch

from worldreel.engine.checkpoints.sizes import umt5_shape
from worldreel.engine.errors import InputError
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.shapes import TEXT_ROWS, Umt5Shape

SIZES = {"vocab_size": 50, "d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 3, "num_heads": 2}
UNUSUAL = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 40, "layer_norm_epsilon": 0.1}


@pytest.mark.parametrize("settings", [{}, UNUSUAL], ids=["published", "unusual"])
@pytest.mark.parametrize("length", [1, 19, TEXT_ROWS])
@torch.no_grad()
def test_rows_equal_those_of_a_padded_and_masked_prompt(settings, length):
    from transformers import UMT5Config, UMT5EncoderModel

    torch.manual_seed(length)
    theirs = UMT5EncoderModel(UMT5Config(**SIZES, **settings)).eval()
    for weight in theirs.parameters():
        weight.normal_(std=0.4)
    ours = Umt5(umt5_shape(theirs.config.to_dict()))
    ours.load_state_dict({name: value for name, value in theirs.state_dict().items() if "embed_tokens" not in name})
    ids, mask = torch.randint(2, 50, (1, TEXT_ROWS)), torch.arange(TEXT_ROWS)[None] < length
    expected = theirs(input_ids=ids * mask, attention_mask=mask).last_hidden_state[0, :length]
    torch.testing.assert_close(ours(ids[0, :length].tolist()), expected)


def test_what_a_config_leaves_out_is_as_in_transformers():
    from transformers import UMT5Config

    assert asdict(Umt5Shape(**SIZES)).items() <= UMT5Config(**SIZES).to_dict().items()


@pytest.mark.parametrize(
    "config, words",
    [
        (SIZES | {"feed_forward_proj": "gated-silu"}, "feed_forward_proj = 'gated-silu'"),
        (SIZES | {"model_type": "t5"}, "model_type = 't5'"),
        ({"d_model": 24}, "vocab_size"),
    ],
)
def test_another_encoder_is_refused(config, words):
    with pytest.raises(InputError, match=words):
        umt5_shape(config)
