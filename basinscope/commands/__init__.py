"""The CLI's commands. Importing a module registers its commands, and docs/cli.md lists them in this order."""

from basinscope.commands import study, capture, store, report, batch, analyze, sae, steering, inject, patching  # noqa: F401, I001
