"""`TrainCallback`: the hooks that our own callbacks and users' share."""

from torch import Tensor

from ..state import TrainState


class TrainCallback:
    """Subclass this, and override any hooks. Each gets the run's `TrainState`.

    Callbacks run in the first process only. An error in one saves the run and ends it.
    """

    def on_train_begin(self, state: TrainState) -> None:
        """Before the first step of this call; `state.step` is not 0 on a resume."""

    def on_step_end(self, state: TrainState) -> None:
        """After each optimizer step. Set `state.should_stop` to make it the last."""

    def on_log(self, state: TrainState) -> None:
        """`state.logs` is a new line of the log."""

    def on_preview(self, state: TrainState) -> None:
        """`state.preview` is a new grid of samples."""

    def on_checkpoint(self, state: TrainState) -> None:
        """`state.checkpoint` is a new checkpoint, whole and on disk."""

    def on_stop(self, state: TrainState) -> None:
        """The last step has been taken, whether the run is finished or `state.interrupted`."""

    def on_train_end(self, state: TrainState) -> None:
        """The run is finished, and its model is in `state.output_dir`."""

    def state_dict(self) -> dict[str, Tensor]:
        """Tensors to keep in each checkpoint."""
        return {}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """On a resume, what `state_dict` gave. This comes before `on_train_begin`."""
