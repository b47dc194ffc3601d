"""Lets the trainers of all outputs and kinds share the threads and the ranks.

A trainer is a generator. It yields a round of independent tasks, and is sent their results. Several
are advanced together, so that their rounds become one. The rounds never depend on the threads or
on timing, so all ranks, and a resumed job, go through the same ones.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

MOST_TOGETHER = 32  # trainers, each of which holds its own copies of the rows


class Task(NamedTuple):
    work: Callable[[], Any]
    # Whether one rank may do it for all, and a checkpoint keep it. If so, it returns a tree of
    # plain values and arrays.
    shared: bool


type Rounds[T] = Generator[list[Task], list[Any], T]


def each[T](
    function: Callable[[Any], T], items: Iterable[Any], shared: bool = False
) -> Rounds[list[T]]:
    """One round, with a task for each item."""
    return (yield [Task(functools.partial(function, item), shared) for item in items])


def together[T](trainers: Iterable[Rounds[T]]) -> Rounds[list[T]]:
    """Their results, in their order."""
    waiting, results = enumerate(trainers), dict[int, T]()
    answered: list[tuple[tuple[int, Rounds[T]], Any]] = []
    while True:
        asking = []
        newcomers: Iterable[Any] = ((new, None) for new in waiting)
        for (index, trainer), answer in itertools.chain(answered, newcomers):
            try:
                asking.append(((index, trainer), trainer.send(answer)))
            except StopIteration as end:
                results[index] = end.value
            if len(asking) == MOST_TOGETHER:
                break
        if not asking:
            return [results[index] for index in range(len(results))]
        answers = iter((yield [task for _, tasks in asking for task in tasks]))
        answered = [(who, [next(answers) for _ in tasks]) for who, tasks in asking]
