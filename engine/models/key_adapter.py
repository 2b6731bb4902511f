"""ABot-World's action adapter, under its published tensor names, and the table that takes its place.

The adapter reads a picture of the held keys, and its result is added to a frame's tokens. That picture is the same
everywhere, so a token's result depends only on the set of keys and on how near the token is to the frame's edges,
where the two 3x3 convolutions meet their padding. Along one axis there are six such places: the five of a row of five
tokens, and that of a token which is a whole row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.shapes import KEY_FLAGS, KEY_PLACES, KEY_SETS

CHANNELS_PER_KEY = 4 * 16 * 16  # a key fills four channels of a picture that is folded 16x16
MIDDLE, ALONE = 2, 5  # two of the places
ROWS = ((slice(0, ALONE), 5), (slice(ALONE, None), 1))  # which places a row of so many tokens has
SETS_AT_ONCE = 64  # keeps the convolutions' scratch space small


class KeyAdapter(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(KEY_FLAGS * CHANNELS_PER_KEY, dim, 2, stride=2)
        block = nn.ModuleDict({name: nn.Conv2d(dim, dim, 3, padding=1) for name in ("conv1", "conv2")})
        self.residual_blocks = nn.ModuleList([block])

    def tabulate(self) -> Tensor:
        """[key set, place down * place across, dim], in fp32. Key k is bit k of a set's number."""
        _, bias, first, first_bias, second, second_bias = (parameter.float() for parameter in self.parameters())
        # Up to the ReLU all is linear, so a set's value is a sum of terms: the bias's, and one for each held key.
        per_key = self.conv.weight.flatten(1).unflatten(1, (KEY_FLAGS, -1)).sum(-1, dtype=torch.float32).T
        terms = torch.cat([per_key, bias[None]])
        numbers = torch.arange(KEY_SETS, 2 * KEY_SETS, device=terms.device)  # the top bit stands for the bias
        held = (numbers[:, None] >> torch.arange(len(terms), device=terms.device) & 1).float()

        table = terms.new_empty(KEY_SETS, len(bias), KEY_PLACES, KEY_PLACES)
        for down, height in ROWS:
            for across, width in ROWS:
                convolved = F.conv2d(terms[:, :, None, None].expand(-1, -1, height, width), first, padding=1)
                for sets, part in zip(held.split(SETS_AT_ONCE), table.split(SETS_AT_ONCE), strict=True):
                    hidden = F.relu(torch.tensordot(sets, convolved, dims=1) + first_bias[:, None, None])
                    residual = F.conv2d(hidden, second, second_bias, padding=1)
                    part[:, :, down, across] = (sets @ terms)[:, :, None, None] + residual
        return table.flatten(2).transpose(1, 2)


def place_weights(rows: int, columns: int) -> Tensor:
    """[tokens, places]. Times a key set's entry of the table, it gives what the adapter adds to each token."""
    return torch.kron(_along_one_axis(rows), _along_one_axis(columns))


def _along_one_axis(tokens: int) -> Tensor:
    """A token gets the middle's value, plus what each of the two edges changes. Only in a row of two or three tokens
    do both edges reach the same one, and then their changes add up, since they enter by different taps."""
    place = torch.eye(KEY_PLACES)
    if tokens == 1:
        return place[ALONE:]
    from_edge = torch.arange(tokens).clamp(max=MIDDLE)
    return place[from_edge] + place[2 * MIDDLE - from_edge.flip(0)] - place[MIDDLE]
