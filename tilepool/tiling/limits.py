"""What a plan must keep to."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    """At least one of `memory` and `tile_shape` is given.

    Attributes:
        memory: Bytes of working memory on each device.
        tile_shape: The longest windows in which the image may be read.
        devices: Over which the first axis is split.
        gradient: Whether the plan will be differentiated.
        streamed: Whether the image and the outputs are in stores, and not in memory.
        skips: Whether tiles may be skipped, which saves nothing in the stages before the last.
    """

    memory: int | None = None
    tile_shape: tuple[int, ...] | None = None
    tiles_per_step: int | None = None
    devices: int = 1
    gradient: bool = False
    streamed: bool = False
    skips: bool = False

    @property
    def steps_at_once(self) -> int:
        """A stream computes two steps at once, while others wait at either end."""
        return 3 if self.streamed else 1
