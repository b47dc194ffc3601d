"""An executable as a simulator."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, final

from tagi_cy._utils import validation as check
from tagi_cy.campaign import _formats as formats
from tagi_cy.campaign._processes import Interrupted, ending, locked, signal_group, supervise

type PathLike = str | os.PathLike[str]
LOG, WORK = "log.txt", "work"
PARAMETERS, RESULTS = "params.in", "results.out"


def _inside(name: PathLike) -> str:
    if (path := Path(name)).is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name} must be a file within a run's folder.")
    return os.fspath(path)


def _source(name: str, given: Any) -> tuple[str | None, re.Pattern[str] | None]:
    """A file, or None for the log; and a pattern, or None to read it by name."""
    if isinstance(given, str) and given.lower().endswith((".csv", ".json")):
        return _inside(given), None
    if not isinstance(given, str) and not (isinstance(given, Sequence) and len(given) == 2):
        raise ValueError(
            f"The output {name} must be a CSV or JSON file, a pattern, or (file, pattern)."
        )
    file, text = (None, given) if isinstance(given, str) else given
    try:
        pattern = re.compile(text, re.MULTILINE)
    except re.PatternError as error:
        raise ValueError(f"The pattern for {name} is not valid: {error}.") from None
    if pattern.groups != 1:
        raise ValueError(rf"The pattern for {name} needs one group, as in 'T = (\S+)'.")
    return file and _inside(file), pattern


@final
class Command:
    """An executable as a simulator. Each run has a folder of its own, and no shell is involved.

    Parameters
    ----------
    arguments : list of str
        The program and its arguments. In these and in the templates, ``{name}`` or
        ``{name:.3f}`` stands for an input's value. One that names an existing file, and no file of
        the run, keeps meaning that file.
    templates : list of paths, or dict, optional
        Each is filled in and written under its name less ``.tmpl``, or under its key.
    outputs : str or dict
        A CSV or JSON file of all the outputs. Or by name: such a file that has it; a regular
        expression with one group, for what the program prints; or a pair of a file and one.
        With `dakota`, the list of the responses' names.
    timeout : float, optional
        In seconds. It ends the program's whole process group, and the run fails.
    files : list of paths, optional
        Files and folders that are copied as they are.
    dakota : bool
        Whether the program is an analysis driver, whose last two arguments are Dakota's
        parameters and results files.
    directory : path, optional
        From which relative paths count; by default the current one.

    Examples
    --------
    >>> solver = tg.Command(["echo", "sag = {load}"], outputs={"sag": r"sag = (\\S+)"})
    >>> solver({"load": 2.5})
    {'sag': 2.5}
    """

    def __init__(
        self,
        arguments: Sequence[PathLike],
        *,
        templates: Iterable[PathLike] | Mapping[str, PathLike] = (),
        outputs: str | Mapping[str, Any] | Sequence[str],
        timeout: float | None = None,
        files: Iterable[PathLike] = (),
        dakota: bool = False,
        directory: PathLike = ".",
    ) -> None:
        for name, given in ("arguments", arguments), ("templates", templates), ("files", files):
            if isinstance(given, str | os.PathLike):
                raise TypeError(f"{name} must be a list, not {given!r}.")
        base = Path(directory).absolute()
        if not isinstance(templates, Mapping):
            templates = {Path(path).name.removesuffix(".tmpl"): path for path in templates}
        # Bytes that are not UTF-8 pass through as they are, and so do line ends.
        self._templates = {
            _inside(name): (base / path).read_bytes().decode("utf-8", "surrogateescape")
            for name, path in templates.items()
        }
        self._files, self._dakota = [base / path for path in files], dakota
        for path in self._files:
            path.stat()
        self._timeout = None if timeout is None else check.real_number(timeout, "timeout", 1e-3)
        self._whole, self._names, self._sources = None, [], {}
        if dakota:
            self._names = [outputs] if isinstance(outputs, str) else list(outputs)
        elif isinstance(outputs, Mapping) and outputs:
            self._sources = {name: _source(name, given) for name, given in outputs.items()}
        elif isinstance(outputs, str) and outputs.lower().endswith((".csv", ".json")):
            self._whole = _inside(outputs)
        else:
            raise ValueError(f"outputs must be a CSV or JSON file, or a dict, not {outputs!r}.")
        own = {*self._templates, self._whole, *(file for file, _ in self._sources.values())}
        own |= {path.name for path in self._files}
        if not (words := [os.fspath(word) for word in arguments]):
            raise ValueError("arguments must start with the program.")
        self._arguments = [
            os.fspath(base / word)
            if os.path.normpath(word) not in own and os.path.isfile(base / word)
            else word
            for word in words
        ]
        if os.path.normpath(words[0]) not in own and not shutil.which(self._arguments[0]):
            raise FileNotFoundError(f"There is no program {words[0]} that can be run.")

    def check(self, values: Mapping[str, Any]) -> None:
        """Refuse an input that the program would never see, or could not tell apart."""
        texts = [*self._arguments, *self._templates.values()]
        for name, value in values.items():
            if self._dakota and len(f"{name} {value}".split()) != 2:
                raise ValueError(f"Dakota's files allow no spaces, as in {name} = {value}.")
            if not self._dakota and all(formats.filled(t, {name: value}) == t for t in texts):
                raise ValueError(f"No argument or template has {{{name}}} for that input.")

    def _prepare(self, values: Mapping[str, Any], work: Path, number: int) -> list[str]:
        """An earlier attempt's outputs must not be read as this one's."""
        if work.exists():
            shutil.rmtree(work)
        work.mkdir()
        for path in self._files:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, work / path.name)
        texts = {name: formats.filled(text, values) for name, text in self._templates.items()}
        if self._dakota:
            texts[PARAMETERS] = formats.dakota_parameters(values, self._names, number)
        for name, text in texts.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(text.encode("utf-8", "surrogateescape"))
        arguments = [formats.filled(word, values) for word in self._arguments]
        return arguments + [PARAMETERS, RESULTS] * self._dakota

    def _read(self, folder: Path) -> dict[str, Any]:
        work, found = folder / WORK, dict[str, Any]()
        if self._dakota:
            return formats.dakota_results(work / RESULTS, self._names)
        names = {file for file, pattern in self._sources.values() if not pattern} | {self._whole}
        tables = {file: formats.read_file(work / file) for file in names if file}
        for name, (file, pattern) in self._sources.items():
            if pattern:
                found[name] = formats.read_pattern(work / file if file else folder / LOG, pattern)
            elif name not in tables[file or ""]:
                raise ValueError(f"{file} has no {name!r}.")
            else:
                found[name] = tables[file or ""][name]
        pairs = (tables[self._whole] if self._whole else found).items()
        return {name: a.values() if isinstance(a, formats.Cells) else a for name, a in pairs}

    def run_in(
        self, folder: Path, values: Mapping[str, Any], number: int = 1, stop: Path | None = None
    ) -> dict[str, Any]:
        """One run, whose log and working folder stay in `folder`."""
        mark = folder / "solver.lock"

        def end_orphan() -> None:
            """It has outlived whatever waited for it, so its result is of no use."""
            host, _, pid = mark.read_text().rpartition(" ")
            if host == socket.gethostname():
                signal_group(int(pid), signal.SIGKILL)

        with locked(mark, end_orphan) as lock, (folder / LOG).open("wb") as log:
            process = subprocess.Popen(
                self._prepare(values, folder / WORK, number),
                cwd=folder / WORK,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[lock.fileno()],
            )

            def has_ended(seconds: float) -> bool:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                return process.returncode is not None

            with contextlib.suppress(OSError):
                lock.truncate(0)
                os.write(lock.fileno(), f"{socket.gethostname()} {process.pid}".encode())
            supervise(process.pid, has_ended, self._timeout, stop)
        if (code := process.returncode) in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):
            raise Interrupted(f"The program {ending(code)}.")
        if code:
            raise RuntimeError(f"The program {ending(code)}.")
        return self._read(folder)

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """One run in a temporary folder. An error carries the end of the log."""
        with tempfile.TemporaryDirectory() as name:
            try:
                return self.run_in(Path(name), values)
            except Exception as error:
                error.add_note(log_tail(Path(name)))
                raise

    def __repr__(self) -> str:
        return f"Command({self._arguments})"


def log_tail(folder: Path) -> str:
    with (folder / LOG).open("a+b") as log:
        log.seek(max(log.tell() - 2000, 0))
        return log.read().decode("utf-8", "replace").strip()
