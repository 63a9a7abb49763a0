"""Muon (Jordan et al. 2024) for convolutions and matrices: momentum, made orthogonal.

`torch.optim.Muon` takes only 2-D parameters and one at a time; here equal shapes share each matrix product.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
# The root mean square of an update, as AdamW's typically is, so one learning rate serves both (Liu et al. 2025).
UPDATE_RMS = 0.2
# Larger temporaries come as fresh pages from the system at every step, which is slow on a CPU.
CPU_STACK_VALUES = 2**21
DEVICE_STACK_VALUES = 2**25


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value of (N, rows, columns) towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    a, b, c = NEWTON_SCHULZ
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)).to(dtype)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _matrix(tensor: Tensor) -> Tensor:
    """Output channels by the rest; a view, for a matrix or a channels-last kernel."""
    return tensor.movedim(1, -1).flatten(1)


class Muon(torch.optim.Optimizer):
    found_inf: Tensor | None = None  # as on PyTorch's fused optimizers: 1 skips the step, with no host sync

    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = dtype
        by_shape = defaultdict(list)
        for parameter in self.param_groups[0]["params"]:
            by_shape[parameter.shape].append(parameter)
        self.momenta: dict[int, Tensor] = {}
        self.stacks: list[list[Tensor]] = []
        for shape, alike in by_shape.items():
            size = max(1, (CPU_STACK_VALUES if alike[0].is_cpu else DEVICE_STACK_VALUES) // shape.numel())
            self.stacks += [alike[start : start + size] for start in range(0, len(alike), size)]

    def _gather_momenta(self, stack: list[Tensor]) -> Tensor:
        """Each parameter's state is a view of its stack's, so checkpoints do not depend on the stacking."""
        momenta = torch.stack([self.state[p].get("momentum", torch.zeros_like(_matrix(p))) for p in stack])
        for parameter, momentum in zip(stack, momenta):
            self.state[parameter]["momentum"] = momentum
        return momenta

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        # Tensors, so that neither skipping a step nor a new rate involves the host.
        taken = self.stacks[0][0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
        rate = taken * group["lr"]
        for index, stack in enumerate(self.stacks):
            gradients = torch.stack([_matrix(parameter.grad) for parameter in stack])  # type: ignore[arg-type]
            if index not in self.momenta:
                self.momenta[index] = self._gather_momenta(stack)
            momentum = self.momenta[index]
            gradients.nan_to_num_(0, 0, 0)
            momentum.lerp_(gradients, taken * (1 - group["momentum"]))
            updates = orthogonalise(gradients.lerp_(momentum, group["momentum"]), self.dtype)
            if group["weight_decay"]:
                torch._foreach_mul_(stack, 1 - rate * group["weight_decay"])
            updates = gradients.copy_(updates).mul_(rate * (UPDATE_RMS * max(gradients.shape[1:]) ** 0.5))
            kernels = updates.unflatten(2, stack[0].movedim(1, -1).shape[1:]).movedim(-1, 2)
            torch._foreach_sub_(stack, kernels.unbind())
