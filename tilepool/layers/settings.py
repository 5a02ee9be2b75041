"""The settings of each layer, and their form as JSON-ready values."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tilepool.geometry.arguments import Ints
from tilepool.geometry.sizes import Bytes
from tilepool.geometry.windows import Padding
from tilepool.pooling.extrema import max_pool
from tilepool.pooling.sums import avg_pool
from tilepool.stores.kinds import is_from
from tilepool.tiling.blend.stitch import Blend
from tilepool.tiling.concat import Concat
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.mirrors import Mirrored
from tilepool.tiling.stitches import Stitch
from tilepool.tiling.subnet import Options
from tilepool.tiling.tiler import Tiler

_STITCHES = {kind.__name__: kind for kind in (Exact, Blend, Concat)}
_NOT_SETTINGS = ("subnet", "parent", "name")
_OPTIONAL = ("memory", "pad_mode", "wrap")  # Configs of format 1 lack them.


def _names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in _NOT_SETTINGS]


def _to_json(value: Any) -> Any:
    if isinstance(value, Stitch):
        settings = {name: getattr(value, name) for name in _names(value)}
        return {"type": type(value).__name__, **_to_json(settings)}
    if isinstance(value, Mapping):
        return {key: _to_json(entry) for key, entry in value.items()}
    if isinstance(value, tuple | list | range):
        return [_to_json(entry) for entry in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | Array) else value


def _hashable(value: Any) -> Any:
    value = _to_json(value) if isinstance(value, np.ndarray | Array) else value
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


def _checked(kind: type, config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(
            f"A config of {kind.__name__} is a dict, as get_config() gives, not {config!r}."
        )
    names = _names(kind)
    faults = {
        "unknown": [k for k in config if k not in names],
        "missing": [k for k in names if k not in (*config, *_OPTIONAL)],
    }
    if found := [f"{fault} keys {keys}" for fault, keys in faults.items() if keys]:
        raise ValueError(
            f"The config of {kind.__name__} has {' and '.join(found)}.\nIt needs exactly {names}."
        )
    return dict(config)


def _stitch(config: Any) -> Stitch:
    name = config.get("type") if isinstance(config, Mapping) else None
    kind = _STITCHES.get(str(name).capitalize())
    if kind is None:
        raise ValueError(f'stitch={config!r} needs a "type", one of {list(_STITCHES)}.')
    return kind(**_checked(kind, {key: value for key, value in config.items() if key != "type"}))


class Configurable:
    def freeze_settings(self) -> None:
        """Turn lists and arrays into tuples, because Flax hashes and compares settings."""
        for name in _names(self):
            object.__setattr__(self, name, _hashable(getattr(self, name)))

    def get_config(self) -> dict[str, Any]:
        """The layer's settings, without its subnet, ready for `json.dumps`."""
        return {name: _to_json(getattr(self, name)) for name in _names(self)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **others: Any) -> Self:
        """Rebuild a layer from `get_config()`. `TileSubnet` also needs `subnet=`."""
        settings = _checked(cls, config)
        if "stitch" in settings:
            settings["stitch"] = _stitch(settings["stitch"])
        return cls(**settings, **others)


@dataclasses.dataclass(eq=False, repr=False)
class _PoolSettings(Configurable):
    window_shape: Ints
    strides: Ints | None = None
    padding: Padding = "VALID"
    dilation: Ints = 1
    remainder: str = "drop"
    axes: Ints | None = None

    def _apply(self, pool: Callable[..., Array], x: ArrayLike, where: ArrayLike | None) -> Array:
        return pool(x, **{name: getattr(self, name) for name in _names(self)}, where=where)


@dataclasses.dataclass(eq=False, repr=False)
class MaxPoolSettings(_PoolSettings):
    def __call__(self, x: ArrayLike, *, where: ArrayLike | None = None) -> Array:
        return self._apply(max_pool, x, where)


@dataclasses.dataclass(eq=False, repr=False)
class AvgPoolSettings(_PoolSettings):
    count_include_pad: bool = True

    def __call__(self, x: ArrayLike, *, where: ArrayLike | None = None) -> Array:
        return self._apply(avg_pool, x, where)


@dataclasses.dataclass(eq=False, repr=False)
class TileSettings(Configurable):
    subnet: Any
    tile_shape: Ints | None = None
    stitch: Stitch = Exact()
    frozen: bool = False
    axes: Ints | None = None
    out_axes: Any = None
    tiles_per_step: int | None = None
    has_aux: bool = False
    pass_origin: bool = False
    mesh_axis: str | None = None
    memory: Bytes | None = None

    def _tiler(self, fn: Callable[..., Any]) -> Tiler:
        if isinstance(self.subnet, Mirrored) and is_from(self.subnet.fn, "flax"):
            raise TypeError(
                "mirrored gives a plain function, so this layer would not own the module's "
                "variables.\nGive the layer the module itself, and mirror the call, as in "
                "mirrored(lambda x, variables: layer.apply(variables, x), axes) or, in NNX, "
                "mirrored(layer, axes)."
            )
        options = Options(
            self.tile_shape,
            self.axes,
            self.out_axes,
            self.has_aux,
            self.pass_origin,
            self.mesh_axis,
        )
        return Tiler(fn, self.stitch, options, self.memory, self.tiles_per_step).checked()
