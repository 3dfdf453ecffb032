"""The pipeline schedules, by name. Each is a class that orders the passes of any stages on any devices."""

from shardwright.core.schedule import ScheduleName
from shardwright.pipeline.schedules.asynchronous import AsyncPredicting, AsyncStashing
from shardwright.pipeline.schedules.synchronous import GPipe, OneForwardOneBackward, Schedule, ZeroBubble

SCHEDULES: dict[ScheduleName, type[Schedule]] = {
    "gpipe": GPipe,
    "1f1b": OneForwardOneBackward,
    "interleaved": Schedule,
    "zero-bubble": ZeroBubble,
    "async": AsyncStashing,
    "async-predict": AsyncPredicting,
}
