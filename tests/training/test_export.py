import json

import torch
from safetensors.torch import load_file

from training import export, prompts
from worldreel.engine.checkpoints.locate import DEMO


def test_the_trainer_makes_the_shipped_text_encoder_and_card():
    made = {name: weight.half() for name, weight in prompts.text_encoder().named_parameters()}
    torch.testing.assert_close(made, load_file(DEMO / "text_encoder/model.safetensors"), rtol=0, atol=0)
    assert export.CARD.model_dump(mode="json", exclude_none=True) == json.loads((DEMO / "worldreel.json").read_text())
