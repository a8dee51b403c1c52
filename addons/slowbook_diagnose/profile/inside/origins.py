"""Note where the job's settings come from: its flags, its trainer and its models."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from slowbook.worker import patching
from slowbook.worker.batches import PLAIN_TYPES
from slowbook_diagnose.profile.inside import creation
from slowbook_diagnose.profile.inside.recording import Option, Origins
from slowbook_diagnose.scripts.inside import hooks


class OriginWatch:
    def __init__(self) -> None:
        self._options: dict[str, Option] = {}
        patching.wrap("argparse:ArgumentParser.parse_known_args", self._parsing)
        patching.wrap(hooks.HYDRA_RUN, self._running_hydra)
        creation.watch()

    def found(self, models: Iterable[Any]) -> Origins:
        """Return the job's command-line options, and the lines that made its trainer and models."""
        settings = {kind: at for kind, at in creation.latest.items() if kind in creation.TRAINERS}
        return Origins(list(self._options.values()), settings, list(map(creation.lines_of, models)))

    def _parsing(self, parse: Any, parser: Any, *arguments: Any, **options: Any) -> Any:
        """Parse arguments with argparse, and note each option's flag and value."""
        values, rest = parse(parser, *arguments, **options)
        for action in parser._actions:  # noqa: SLF001
            value = getattr(values, action.dest, ())
            value = getattr(value, "value", value)  # of an enum
            if action.option_strings and (value is None or type(value) in PLAIN_TYPES):
                flag = max(action.option_strings, key=lambda f: (f[:5] != "--no-", len(f)))
                sets = repr(action.const) if action.nargs == 0 else None
                self._options[flag] = Option(action.dest, flag, _kept(value), sets)
        return values, rest

    def _running_hydra(self, run: Any, *arguments: Any, **options: Any) -> Any:
        """Run a Hydra job, and note each value in its config."""
        plain = sys.modules["omegaconf"].OmegaConf.to_container(options["config"])
        for path, value in _leaves({name: plain[name] for name in plain if name != "hydra"}):
            flag = ".".join(path) + "="
            self._options[flag] = Option(path[-1], flag, _kept(value))
        return run(*arguments, **options)


def _kept(value: Any) -> Any:
    """Return an option's value in a form that is safe to store.

    A string becomes "", unless it names an optimizer.
    """
    return value if not isinstance(value, str) or value.startswith(("torch.optim", "adam")) else ""


def _leaves(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each plain value in a nested config, with its path."""
    if isinstance(config, dict):
        for name, inner in config.items():
            yield from _leaves(inner, (*path, str(name)))
    elif config is None or type(config) in PLAIN_TYPES:
        yield path, config
