"""Runs a program. An all-reduce goes on beside later instructions until one needs its variable."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardcheck.gpu.agreement import refuse
from shardcheck.gpu.collectives.reducing import all_reduce
from shardcheck.gpu.devices import Array
from shardcheck.gpu.training.fusing import fused_view
from shardcheck.gpu.training.program import Instruction
from shardcheck.gpu.training.rings import resolve_ring
from shardcheck.gpu.work import Work
from shardcheck.schema.errors import InputError

Ops = Mapping[str, Callable[..., Any]]
_OWN_OPS = ("c_allreduce_sum", "check_memory_continue", "depend")


def execute(
    program: Sequence[Instruction],
    variables: dict[str, Array],
    ops: Ops | None = None,
    *,
    algorithm: str = "auto",
) -> None:
    """Runs `program` on `variables`. `ops[type](*inputs, **attrs)` gives another type's outputs.

    After an error, a rank refuses its remaining all-reduces, so its peers fail and none waits.
    """
    for step in program:
        if not isinstance(step, Instruction):
            kind = type(step).__name__
            raise InputError(f"a program holds Instructions, not {kind}: see rewrite_all_reduce")
    run = _Run(variables, ops or {}, algorithm)
    run.attempt(run.check, program)
    for instruction in program:
        run.step(instruction)
    run.finish()


def _names(slots: Mapping[str, Sequence[str]]) -> list[str]:
    return [name for names in slots.values() for name in names]


class _Run:
    def __init__(self, variables: dict[str, Array], ops: Ops, algorithm: str) -> None:
        self._variables, self._ops, self._algorithm = variables, ops, algorithm
        self._started: list[Work[Any]] = []
        # For each variable, the work that must end before it is used.
        self._pending: dict[str, list[Work[Any]]] = {}
        self._problem: Exception | None = None
        self._fused: list[str] = []

    def check(self, program: Sequence[Instruction]) -> None:
        """Finds what can be found before any variable has changed."""
        known, remade = set(self._variables), set[str]()
        for number, step in enumerate(program):
            if step.type not in (*_OWN_OPS, *self._ops):
                raise InputError(f"instruction {number} has the unknown type {step.type!r}")
            for name in sorted(set(_names(step.inputs)) - known):
                raise InputError(
                    f"instruction {number} ({step.type}) reads {name!r}, which is unset"
                )
            if step.type == "c_allreduce_sum":
                resolve_ring(step.attrs["ring_id"])
            if step.type == "check_memory_continue" and not remade & {*step.inputs["X"]}:
                self._fuse(step)
            known.update(_names(step.outputs))
            remade.update(() if step.type in _OWN_OPS else _names(step.outputs))

    def step(self, step: Instruction) -> None:
        if step.type != "depend":
            for name in (*_names(step.inputs), *_names(step.outputs)):
                for work in self._pending.pop(name, ()):
                    self.attempt(work.wait)
        if self._problem is None:
            self.attempt(self._carry_out, step)
        if self._problem is not None and step.type == "c_allreduce_sum":
            # A ring that this rank lacks has no peer that waits for it.
            with suppress(InputError, KeyError):
                self._started.append(refuse(resolve_ring(step.attrs["ring_id"]), self._problem))

    def finish(self) -> None:
        own, self._problem = self._problem, None
        for work in self._started:
            self.attempt(work.wait)
        for name in self._fused:
            self._variables.pop(name, None)
        # A refusal comes back in the words that the peers got.
        if problem := self._problem or own:
            raise problem from (None if problem is own else own)

    def attempt(self, action: Callable[..., Any], *args: Any) -> None:
        try:
            action(*args)
        except Exception as problem:
            self._problem = self._problem or problem

    def _carry_out(self, step: Instruction) -> None:
        variables = self._variables
        if step.type == "c_allreduce_sum":
            (x,), (out,) = step.inputs["X"], step.outputs["Out"]
            group, target = resolve_ring(step.attrs["ring_id"]), variables[out]
            work = all_reduce.start(group, variables[x], out=target, algorithm=self._algorithm)
            self._started.append(work)
            self._pending[x], self._pending[out] = [work], [work]
        elif step.type == "check_memory_continue":
            (out,) = step.outputs["Out"]
            variables[out] = self._fuse(step)
            self._fused.append(out)
        elif step.type == "depend":
            (x,), (out,) = step.inputs["X"], step.outputs["Out"]
            variables[out] = variables[x]
            waits = [self._pending.get(name, []) for name in _names(step.inputs)]
            self._pending[out] = [work for works in waits for work in works]
        else:
            made = self._ops[step.type](*map(variables.get, _names(step.inputs)), **step.attrs)
            listed = made if isinstance(made, list | tuple) else [] if made is None else [made]
            names = _names(step.outputs)
            if len(listed) != len(names):
                raise InputError(f"{step.type} gave {len(listed)} values for the outputs {names}")
            variables.update(zip(names, listed, strict=True))

    def _fuse(self, step: Instruction) -> Array:
        names = step.inputs["X"]
        if len(set(names)) != len(names):
            raise InputError(f"a tensor is fused twice in {list(names)}")
        return fused_view({name: self._variables[name] for name in names})
