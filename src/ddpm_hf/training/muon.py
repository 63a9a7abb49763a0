"""`create_optimizer`: Muon (Jordan et al. 2024) for the hidden layers, and Adam for the rest.

Muon is momentum, made orthogonal. `torch.optim.Muon` takes only 2-D parameters and one at a time; here it takes
convolutions too, and equal shapes share each matrix product.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..errors import InputError, check_range
from ..runtime.devices import bf16_or_fp32

# Rates at a first width of 32; fine-tuning takes a share of them.
RATES = {"muon": 4e-3, "adam": 2e-3}
FINE_TUNING_SHARES = {"muon": 0.25, "adam": 0.1}
FAST_BETA2 = 0.95
MOMENTUM = 0.85
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
# The root mean square of an update, as AdamW's typically is, so one learning rate serves both (Liu et al. 2025).
UPDATE_RMS = 0.2
# Beside Muon, the few parameters that are left to Adam do best at a higher rate.
ADAM_RATE_BESIDE_MUON = 3
# Larger temporaries come as fresh pages from the system at every step, which is slow on a CPU.
CPU_STACK_VALUES = 2**21
DEVICE_STACK_VALUES = 2**25


def default_rate(optimizer: str, width: int, fine_tunes: bool = False) -> float:
    """Return the learning rate for a network whose first layer has `width` channels."""
    rate = RATES[optimizer] * math.sqrt(32 / width)
    return float(f"{rate * FINE_TUNING_SHARES[optimizer] if fine_tunes else rate:.2g}")


def create_optimizer(
    unet: nn.Module,
    learning_rate: float | None = None,
    *,
    betas: tuple[float, float] = (0.9, FAST_BETA2),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    muon: bool = True,
) -> "MuonAndAdam":
    """Return the default recipe's optimizer, as one `torch.optim.Optimizer`.

    Muon takes the hidden convolutions and matrices. Adam takes the layers that touch pixels, the embeddings, the norms
    and the biases, at three times the rate. Frozen parameters are left out.

    Args:
        unet: The network. It may move to its device afterwards.
        learning_rate: Default: the recipe's, for a new network of this width. Fine-tune at a quarter of that.
        betas: Adam's.
        eps: Adam's.
        weight_decay: Decoupled, as in AdamW.
        muon: False leaves every parameter to Adam.
    """
    if not isinstance(unet, nn.Module):
        raise InputError("create_optimizer takes the network itself, not its parameters")
    layers = {name: module for name, module in unet.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)}
    if learning_rate is None:
        learning_rate = default_rate("muon" if muon else "adam", width=len(next(iter(layers.values())).weight))
    check_range("learning_rate", learning_rate, 0)
    hidden = {layer.weight for name, layer in layers.items() if muon and not name.endswith(("conv_in", "conv_out"))}
    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    inner = [parameter for parameter in trained if parameter in hidden]
    outer = [parameter for parameter in trained if parameter not in hidden]
    factor = ADAM_RATE_BESIDE_MUON if inner else 1
    groups: list[dict[str, Any]] = [
        {"params": inner, "lr": learning_rate, "rate_factor": 1, "muon": True},
        {"params": outer, "lr": factor * learning_rate, "rate_factor": factor, "muon": False},
    ]
    # `fused` has `load_state_dict` put Adam's step counts on the device.
    defaults = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True}
    return MuonAndAdam([group for group in groups if group["params"]], defaults)


class MuonAndAdam(torch.optim.Optimizer):
    """Steps each group by Muon or by AdamW. A rate may be a tensor, and nothing makes the host wait."""

    found_inf: Tensor | None = None  # as on PyTorch's fused optimizers: 1 skips the step
    is_exact = False  # whether Muon multiplies in float32 even where bf16 is faster

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                (self._step_muon if group["muon"] else self._step_adam)(parameters, group)
        return loss

    def _step_adam(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter]["step"] = parameter.new_zeros((), dtype=torch.float32)
        states = [self.state[parameter] for parameter in parameters]
        means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        gradients = [parameter.grad for parameter in parameters]
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "fused")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, gradients, means, squares, [], steps, found_inf=self.found_inf, **options)

    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        taken = parameters[0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
        rate = taken * group["lr"]
        dtype = torch.float32 if self.is_exact else bf16_or_fp32(taken.device)
        for stack in _stacks(parameters):
            gradients = torch.stack([_matrix(parameter.grad) for parameter in stack]).nan_to_num_(0, 0, 0)
            for parameter in stack:
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(gradients[0])
            kept = [self.state[parameter]["momentum"] for parameter in stack]
            momenta = torch.stack(kept).lerp_(gradients, taken * (1 - MOMENTUM))
            torch._foreach_copy_(kept, momenta.unbind())
            updates = orthogonalise(gradients.lerp_(momenta, MOMENTUM), dtype)
            if group["weight_decay"]:
                torch._foreach_mul_(stack, 1 - rate * group["weight_decay"])
            updates = gradients.copy_(updates).mul_(rate * (UPDATE_RMS * max(gradients.shape[1:]) ** 0.5))
            kernels = updates.unflatten(2, stack[0].movedim(1, -1).shape[1:]).movedim(-1, 2)
            torch._foreach_sub_(stack, kernels.unbind())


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
    """Return output channels by the rest. That is a view, for a matrix or a channels-last kernel."""
    return tensor.movedim(1, -1).flatten(1)


def _stacks(parameters: list[Any]) -> list[list[Any]]:
    """Group parameters of equal shape."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        by_shape[parameter.shape].append(parameter)
    stacks = []
    for shape, alike in by_shape.items():
        size = max(1, (CPU_STACK_VALUES if alike[0].is_cpu else DEVICE_STACK_VALUES) // shape.numel())
        stacks += [alike[start : start + size] for start in range(0, len(alike), size)]
    return stacks
