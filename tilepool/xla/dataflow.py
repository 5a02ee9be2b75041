"""Follows labels through a jaxpr, into its calls, branches and loops."""

from collections.abc import Callable, Iterable, Sequence

from tilepool.xla.equations import Kind, body_of, has_effects, kind_of, scan_layout
from tilepool.xla.internals import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from tilepool.xla.jaxprs import inner_jaxprs, is_inexact, opened

type Labels[T] = list[frozenset[T]]  # One set for each of several values.
# Sees every equation with its operands' labels, and gives the labels of all its results. Those of
# a call, a branch or a loop come from its body instead.
type Rule[T] = Callable[[JaxprEqn, Labels[T]], frozenset[T]]


def union[T](labels: Sequence[frozenset[T]]) -> frozenset[T]:
    return frozenset().union(*labels)


def propagate[T](jaxpr: Jaxpr, inputs: Labels[T], rule: Rule[T]) -> Labels[T]:
    """The labels of a jaxpr's results, given those of its arguments. Constants have none."""
    known: dict[Var, frozenset[T]] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Var | Literal]) -> Labels[T]:
        return [frozenset() if isinstance(a, Literal) else known.get(a, frozenset()) for a in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _results(eqn, read(eqn.invars), rule), strict=True))
    return read(jaxpr.outvars)


def _results[T](eqn: JaxprEqn, operands: Labels[T], rule: Rule[T]) -> Labels[T]:
    own = [rule(eqn, operands)] * len(eqn.outvars)
    name, bodies = eqn.primitive.name, [opened(inner)[0] for inner in inner_jaxprs(eqn.params)]
    if name == "while":
        return _while(eqn, operands, rule)
    if name == "scan":
        return _scan(eqn, bodies[0], operands, rule)
    if name == "cond":
        return _any_of(bodies, rule(eqn, operands[:1]), operands[1:], rule)
    if name == "tilepool_sweep":
        return _sweep(eqn, bodies, operands, rule)
    if [(len(body.invars), len(body.outvars)) for body in bodies] == [(len(operands), len(own))]:
        return propagate(bodies[0], operands, rule)
    for body in bodies:  # Any operand may reach any argument.
        propagate(body, [union(operands)] * len(body.invars), rule)
    return own


def _any_of[T](
    bodies: Sequence[Jaxpr], selector: frozenset[T], operands: Labels[T], rule: Rule[T]
) -> Labels[T]:
    """The `selector` picks a branch or some tiles. The operands are the bodies' last arguments."""
    results = [
        propagate(body, [selector] * (len(body.invars) - len(operands)) + operands, rule)
        for body in bodies
    ]
    return [selector | union(column) for column in zip(*results, strict=True)]


def _sweep[T](
    eqn: JaxprEqn, bodies: Sequence[Jaxpr], labels: Labels[T], rule: Rule[T]
) -> Labels[T]:
    first, (sources, targets) = 1 + len(eqn.params["seeded"]), eqn.params["wiring"]
    operands, canvases = labels[first:], [frozenset[T]()] * len(eqn.params["types"])
    pieces = _any_of(bodies, rule(eqn, labels[:first]), [operands[i] for i in sources], rule)
    for target, piece in zip(targets, pieces, strict=True):
        canvases[target] |= piece
    return canvases + [operands[i] for i in eqn.params["handed_on"]]


def _looped[T](body: Jaxpr, operands: Labels[T], carry: slice, rule: Rule[T]) -> Labels[T]:
    """A loop's results, once its carry gains no more labels. The carry leads the results."""
    operands = list(operands)
    while True:
        results = propagate(body, operands, rule)
        carried = [old | new for old, new in zip(operands[carry], results, strict=False)]
        if carried == operands[carry]:
            return carried + results[len(carried) :]
        operands[carry] = carried


def _scan[T](eqn: JaxprEqn, body: Jaxpr, operands: Labels[T], rule: Rule[T]) -> Labels[T]:
    layout = scan_layout(eqn)
    return _looped(body, operands, slice(layout.constants, sum(layout)), rule)


def _while[T](eqn: JaxprEqn, operands: Labels[T], rule: Rule[T]) -> Labels[T]:
    test, body = (opened(eqn.params[name])[0] for name in ("cond_jaxpr", "body_jaxpr"))
    count = eqn.params["cond_nconsts"]
    results = _looped(body, operands[count:], slice(eqn.params["body_nconsts"], None), rule)
    (condition,) = propagate(test, operands[:count] + results, rule)
    return [labels | condition for labels in results]


def varying(jaxpr: Jaxpr, on_constant: Callable[[JaxprEqn], None] = lambda _: None) -> list[bool]:
    """Whether each result depends on an argument. `on_constant` sees the equations that do not."""

    def rule(eqn: JaxprEqn, operands: Labels[bool]) -> frozenset[bool]:
        if not any(operands):
            on_constant(eqn)
        return union(operands)

    return list(map(bool, propagate(jaxpr, [frozenset([True])] * len(jaxpr.invars), rule)))


def with_tangents(closed: Jaxpr | ClosedJaxpr, moving: Iterable[int]) -> set[int]:
    """The results that may have a tangent, if the `moving` arguments do.

    The others must get none, because a zero times an infinite slope is NaN. A custom rule need not
    follow its function, so it is not looked into.
    """
    jaxpr = opened(closed)[0]
    reached = {jaxpr.invars[i] for i in moving}
    for eqn in jaxpr.eqns:
        own = [i for i, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in reached]
        if has_effects(eqn):
            reached.update(eqn.outvars)
        elif own and kind_of(eqn) in (Kind.CALL, Kind.CHECKPOINT):
            reached.update(eqn.outvars[i] for i in with_tangents(body_of(eqn), own))
        elif own and eqn.primitive.name != "stop_gradient":
            reached.update(var for var in eqn.outvars if is_inexact(var.aval))
    results = enumerate(jaxpr.outvars)
    return {i for i, v in results if isinstance(v, Var) and v in reached and is_inexact(v.aval)}
