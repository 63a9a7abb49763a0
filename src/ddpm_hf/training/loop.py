"""The training loop."""

import logging
import time

import torch
import torch.distributed as distributed
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import RunError
from .interrupts import Interrupted, StopRequest
from .learner import Learner
from .steward import Position, Steward

logger = logging.getLogger(__name__)

# Enough for fp16's loss scale to halve its way down to one that works.
MAX_BAD_STREAK = 20
MAX_BAD_AT_THE_END = 3


def run_loop(learner: Learner, at: Position, steward: Steward | None, stop: StopRequest) -> None:
    """Advance `at` to the end of the run, and save on every way out. Only the first process has a steward."""
    first_step = at.step
    try:
        _take_steps(learner, at, steward, stop)
    except RunError:
        raise  # it has been saved, or cannot be
    except BaseException:
        if steward and at.step > first_step and learner.is_between_steps:
            with steward.extras.attempt("save after the error"):
                steward.save()
                logger.warning("Saved at step %d; continue with --resume_from_checkpoint latest", at.step)
        raise
    if steward:
        steward.save()


def _take_steps(learner: Learner, at: Position, steward: Steward | None, stop: StopRequest) -> None:
    settings = learner.settings
    # A group on the host, so that agreeing on the clock and on signals never waits for a GPU.
    group = distributed.new_group(backend="gloo") if learner.accelerator.num_processes > 1 else None
    origin, window, since = time.perf_counter() - at.seconds, [], at.seconds

    def progress() -> float:
        return settings.progress(at.step, at.seconds)

    with tqdm(
        total=settings.max_train_steps,
        initial=at.step,
        desc="Training",
        unit="step",
        disable=not steward,
        mininterval=1,
        smoothing=0.1,
    ) as bar:
        while progress() < 1:
            window.append(learner.step(at.step + 1, at.seen, progress()))
            at.step, at.seen = at.step + 1, at.seen + settings.pictures_per_step
            learner.is_between_steps = True
            shared = torch.tensor([time.perf_counter() - origin, stop.signal_number], dtype=torch.float64)
            if group is not None:
                distributed.all_reduce(shared, distributed.ReduceOp.MAX, group)
            at.seconds = float(shared[0])
            if settings.max_train_minutes:
                bar.total = max(at.step, round(at.step / progress()))
            bar.update()
            if at.step % settings.logging_steps == 0 or progress() >= 1 or shared[1]:
                values = _summarise(learner, window, at, at.seconds - since)
                window, since = [], at.seconds
                if steward:
                    steward.journal.record(at.step, values)
                    bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
                # A run that ends here must have taken a good step, or it might replace a model with nothing.
                limit = MAX_BAD_STREAK if progress() < 1 else MAX_BAD_AT_THE_END
                _check_streak(learner, at.step, min(at.step, limit) if progress() >= 1 or shared[1] else limit)
            if shared[1]:
                if steward:
                    steward.save()
                if group is not None:
                    distributed.barrier(group)  # a launcher kills the rest when the first process exits
                raise Interrupted(
                    f"stopped and saved at step {at.step}; continue with --resume_from_checkpoint latest",
                    int(shared[1]),
                )
            if steward and progress() < 1:
                steward.after_step()


def _summarise(
    learner: Learner, window: list[dict[str, Tensor | float]], at: Position, seconds: float
) -> dict[str, float]:
    """Means over the steps since the last line. This is where the host waits for the device."""
    measured = torch.stack(
        [torch.stack([torch.as_tensor(step[name]) for name in ("loss", "grad_norm")]) for step in window]
    )
    measured = learner.accelerator.reduce(measured, "mean").cpu()
    good = measured.isfinite().all(1)
    loss, grad_norm = measured[good].mean(0).tolist()
    return {
        "loss": loss,
        "grad_norm": grad_norm,
        "lr": float(window[-1]["lr"]),
        "ema_decay": float(window[-1]["ema_decay"]),
        "skipped_steps": int((~good).sum()),
        "epoch": at.seen / len(learner.stream.members),
        "seconds": at.seconds,
        "images_per_second": len(window) * learner.settings.pictures_per_step / seconds,
    }


def _check_streak(learner: Learner, step: int, limit: int) -> None:
    if (streak := int(learner.updater.bad_streak)) >= limit:
        raise RunError(
            f"the loss or its gradient was not finite (NaN or inf) in the {streak} steps up to {step}; none of them "
            "reached the weights. Lower --learning_rate, or use --mixed_precision no, and resume"
        )
