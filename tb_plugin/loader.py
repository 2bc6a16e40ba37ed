"""TensorBoard's entry point. An error on importing this file would stop TensorBoard, so it imports ours late."""

from __future__ import annotations

from typing import Any

from tensorboard.plugins import base_plugin


class ConvergenceLoader(base_plugin.TBLoader):
    def fix_flags(self, flags: Any) -> None:
        # The loaders keep a sample of 10 or 100 records unless told otherwise; 0 means all. A local `--logdir` is
        # read from its files, and there a second copy in the loader would only cost memory.
        if not flags.logdir or "://" in flags.logdir:
            flags.samples_per_plugin = {"convergence": 0, **(flags.samples_per_plugin or {})}

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        from tb_plugin.plugin import ConvergencePlugin

        return ConvergencePlugin(context)
