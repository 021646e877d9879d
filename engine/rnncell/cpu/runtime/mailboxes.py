"""The memory through which a call and the pool's workers talk.

One call at a time holds the pool. It is the *caller*. Each worker has a mailbox, whose state says
who may touch it:

| From   | To     | By     | How   | Meaning                                              |
| ------ | ------ | ------ | ----- | ---------------------------------------------------- |
| IDLE   | POSTED | caller | store | A part is in the mailbox, for whoever claims it      |
| POSTED | TAKEN  | worker | swap  | The worker has claimed the part, and is running it   |
| POSTED | IDLE   | caller | swap  | The caller has claimed the part, and runs it itself  |
| TAKEN  | IDLE   | worker | store | The part is done, and its results can be seen        |
| IDLE   | PINGED | caller | store | The caller is timing a round trip                    |
| PINGED | IDLE   | either | swap  | The worker has answered, or the caller has given up  |

A swap is a compare-and-swap, used where both sides may leave a state, so that exactly one does.
The caller waits without limit only on TAKEN, so never for a worker that is asleep.

Between parts, a worker is in one of these states, which its flags show:

| State    | Flag      | Begins when                             | Ends when                       |
| -------- | --------- | --------------------------------------- | ------------------------------- |
| spinning |           | It starts, wakes or has rested          | One of the others begins        |
| asleep   | asleep    | No call has wanted it for a while       | A caller clears `asleep`        |
| resting  | resting   | Another process has kept its core       | Its time is up. Callers skip it |
| gone     | dismissed | The interpreter exits                   |                                 |

Whoever else clears `asleep` signals the semaphore once. A caller sets `wanted` before it looks at
`asleep`, and a worker sets `asleep` before it looks at `wanted`, so one of them sees the other.
"""

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.structs import Atomic, Struct, struct_at

IDLE, POSTED, TAKEN, PINGED = range(4)

# Thread n has the bytes from n * THREAD_BYTES on. Those of thread 0, the caller, hold `PoolState`.
# Cache lines are fetched in pairs, so a mailbox and the flags have a pair each.
FLAGS_OFFSET = 128
THREAD_BYTES = 256


class PoolState(Struct):
    held: Atomic
    workers: Atomic  # that have started
    requested: int  # workers, of which the system may have refused some
    round_trip_ns: int  # for a word to reach a worker and come back; 0 until it is known
    measured_at: int


class Mailbox(Struct):
    state: Atomic
    # The part is task(argument, index, part, parts).
    task: int
    argument: int
    index: int
    part: int
    parts: int
    parts_done: int  # by this worker, since it started


class WorkerFlags(Struct):
    wanted: Atomic  # by the call that holds the pool
    asleep: Atomic
    resting: Atomic
    dismissed: Atomic
    semaphore: int
    callers_core: Atomic  # when it last set `wanted`


@inlined
def mailbox_of(pool: int, worker: int) -> Mailbox:
    return struct_at(Mailbox, pool + worker * THREAD_BYTES)


@inlined
def flags_of(pool: int, worker: int) -> WorkerFlags:
    return struct_at(WorkerFlags, pool + worker * THREAD_BYTES + FLAGS_OFFSET)
