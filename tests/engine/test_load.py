"""The DiT's weights in the forms that they take on a card."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.in_process import CONFIG
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.kernels.fp8 import FP8, quantise_rows
from worldreel.engine.ranks.load import load_dit

CPU = torch.device("cpu")


def test_each_tensor_is_quantised_from_its_stored_value():
    spec = find_model(CONFIG)
    stored = load_dit(spec, CPU, torch.float32).state_dict()
    loaded = load_dit(spec, CPU, torch.bfloat16, fp8=True).state_dict()
    assert sum(tensor.dtype == FP8 for tensor in loaded.values()) == 10 * spec.dit.layers
    for name, tensor in stored.items():
        if loaded[name].dtype == FP8:
            tensor, scale = quantise_rows(tensor)
            assert torch.equal(loaded[name.removesuffix("weight") + "scale"], scale)
        assert torch.equal(loaded[name].float(), tensor.to(loaded[name].dtype).float())


def test_nothing_lasting_is_allocated_after_the_first_temporary():
    made = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.is_cpu and not operator._schema.returns[0].alias_info:
                made.append(result)
            return result

    with Allocations():
        weights = list(load_dit(find_model(CONFIG), CPU, torch.bfloat16, fp8=True).parameters())
    assert len(made) > len(weights)
    assert [tensor.data_ptr() for tensor in made[: len(weights)]] == [weight.data_ptr() for weight in weights]


def test_only_layers_that_no_chunk_runs_stay_on_the_host():
    dit = load_dit(find_model(CONFIG), torch.device("meta"), torch.bfloat16, fp8=True, rare_on_host=True)
    on_host = {name.rpartition(".")[0] for name, weight in dit.named_parameters() if weight.is_cpu}
    blocks = {f"blocks.{layer}.cross_attn.{part}" for layer in range(len(dit.blocks)) for part in "kv"}
    embeddings = {"text_embedding.0", "text_embedding.2", "time_embedding.0", "time_embedding.2", "time_projection.1"}
    assert on_host == blocks | embeddings
    text = dit.text_embedding(torch.empty(1, 5, dit.shape.text_dim, device="meta"))
    assert dit.blocks[0].cross_attn.keys_values(text).is_meta
