"""The dynamic loss scale of fp16."""

from dataclasses import dataclass

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


@dataclass
class LossScale:
    dynamic: bool
    value: float = 1.0
    good_steps: int = 0

    def __post_init__(self) -> None:
        self.value = _FIRST_SCALE if self.dynamic else 1.0

    @property
    def state(self) -> tuple[float, int]:
        return self.value, self.good_steps

    def restore(self, state: tuple[float, int] | None) -> None:
        if self.dynamic and state:
            self.value, self.good_steps = state

    def adapt(self, finite: bool) -> bool:
        """Returns whether the step may be taken."""
        if not finite:
            self.good_steps = 0
            self.value = max(1.0, self.value / 2)
            return False
        self.good_steps += 1
        if self.good_steps % _STEPS_BEFORE_DOUBLING == 0:
            self.value *= 2
        return True
