"""The settings for monitoring a run. None of them changes its result."""

import importlib.util
import re
from typing import Annotated, Literal

from pydantic import BeforeValidator

from shardwright.errors import InputError
from shardwright.settings.fields import NonEmptyString, SettingsSection, define_optional_setting


class LogSettings(SettingsSection):
    """Experiment trackers and profiling."""

    tensorboard: Literal["off", "on"] = define_optional_setting(
        "off", "Whether metrics are also written for TensorBoard.", "off"
    )
    wandb: NonEmptyString = define_optional_setting(
        "", "The Weights & Biases project that metrics are sent to.", "none"
    )
    profile: Annotated[NonEmptyString, BeforeValidator(str)] = define_optional_setting(
        "", "A step, or a range such as 10-12, to profile on each rank.", "none"
    )

    def parse_profiled_steps(self) -> range:
        if not self.profile:
            return range(0)
        match = re.fullmatch(r"([1-9]\d{0,9})(?:-(\d{1,10}))?", self.profile)
        steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not steps:
            raise InputError(f"log.profile: {self.profile!r} is not a step or a range like 10-12")
        return steps

    def check_values(self) -> None:
        """Raise InputError for a malformed `profile`, or a tracker that is not installed."""
        self.parse_profiled_steps()
        trackers = {"tensorboard": self.tensorboard == "on", "wandb": bool(self.wandb)}
        for name, is_enabled in trackers.items():
            if is_enabled and not importlib.util.find_spec(name):
                raise InputError(f"log.{name} needs another package: pip install {name}")
