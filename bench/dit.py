"""The blocks of a diffusion transformer, of DiT-XL's size."""

from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS = 1152, 16


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, [WIDTH], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        parts = self.modulation(functional.silu(condition))[:, None].chunk(6, -1)
        heads = self.qkv(modulated(x, *parts[:2])).unflatten(-1, (3, HEADS, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + parts[2] * self.out(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.up(modulated(x, *parts[3:5])), approximate="tanh")
        return x + parts[5] * self.down(hidden)


class DiT(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x
