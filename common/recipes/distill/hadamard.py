"""The matrix with which PHI-S spreads variance evenly over the channels."""

import math

import torch
from torch import Tensor


def hadamard(width: int) -> Tensor:
    """An orthonormal matrix with entries of equal size, where Sylvester or Paley give one; else a random one."""
    if width == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    power_of_two = width.bit_count() == 1
    if not power_of_two and width % 4 == 0 and _is_prime(width - 1):
        return _paley(width)
    if width % 2 == 0:  # Sylvester's doubling
        pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / math.sqrt(2)
        return torch.kron(pair, hadamard(width // 2).contiguous())
    generator = torch.Generator().manual_seed(0)
    return torch.linalg.qr(torch.randn(width, width, dtype=torch.float64, generator=generator)).Q


def _paley(width: int) -> Tensor:
    prime = width - 1
    numbers = torch.arange(prime)
    is_square = torch.zeros(prime, dtype=torch.bool).index_fill_(0, numbers**2 % prime, True)
    matrix = torch.ones(width, width, dtype=torch.float64)
    matrix[1:, 0] = -1
    matrix[1:, 1:] = torch.where(is_square[(numbers[:, None] - numbers) % prime], 1.0, -1.0)
    return matrix / math.sqrt(width)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
