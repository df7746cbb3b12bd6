"""Who answers an agent's questions, and how: one at a time at a dialog, or from a queue that a program reads."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from weakref import WeakValueDictionary

from msgspec import Struct

from capgraph.core.agents import Launch
from capgraph.core.ports import Approval, ApprovalRequest, Approver, Elicitor, User
from capgraph.system.failures import report_failure


class Responders(Struct, frozen=True, kw_only=True):
    approver: Approver | None = None
    background_approver: Approver | None = None
    user: User | None = None
    elicitor: Elicitor | None = None

    def approver_for(self, launch: Launch) -> Approver | None:
        return self.background_approver if launch.in_background else self.approver


async def answer_of(approver: Approver, request: ApprovalRequest) -> Approval:
    """An approver that fails, or that gives anything but an `Approval`, denies."""
    try:
        answer = await approver(request)
    except Exception as error:
        return Approval(False, message=f"the approver failed ({report_failure('The approver', error)})")
    if not isinstance(answer, Approval) or not isinstance(answer.allowed, bool):
        return Approval(False, message=f"the approver gave {type(answer).__name__}, not Approval(True or False)")
    return answer


class ApproverLocks:
    """Keeps an approver to one question at a time from each conversation. Conversations never wait for each other."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    def turn(self, approver: Approver, conversation: str) -> AbstractAsyncContextManager[None]:
        if isinstance(approver, ApprovalQueue):  # a queue takes any number of requests, each with its own deadline
            return nullcontext()
        key = id(getattr(approver, "__self__", approver)), conversation  # a bound method is a new object each time
        return self._locks.setdefault(key, asyncio.Lock())


class QueuedRequest:
    """A request that waits in an `ApprovalQueue`. `request.agent` says whose it is."""

    def __init__(self, request: ApprovalRequest) -> None:
        self.request = request
        self._answer: asyncio.Future[Approval] = asyncio.get_running_loop().create_future()

    @property
    def open(self) -> bool:
        """False once it is answered, has timed out, or its call is cancelled."""
        return not self._answer.done()

    def allow(self, *, remember: bool = False) -> bool:
        return self.answer(Approval(True, remember))

    def deny(self, message: str | None = None) -> bool:
        return self.answer(Approval(False, message=message))

    def answer(self, approval: Approval) -> bool:
        """Returns False, and changes nothing, if the request is no longer open."""
        if was_open := self.open:
            self._answer.set_result(approval)
        return was_open


class ApprovalQueue:
    """An `Approver` for agents that cannot open a dialog. What nobody answers within `timeout` seconds is denied.

    async for pending in queue:
        pending.allow() if pending.request.agent == "docs" else pending.deny("ask the release manager")
    """

    def __init__(self, timeout: float = 300) -> None:
        self.timeout = timeout
        self._is_read: dict[QueuedRequest, bool] = {}
        """The requests whose calls wait, oldest first."""
        self._arrival = asyncio.Event()

    @property
    def pending(self) -> tuple[QueuedRequest, ...]:
        """Every request that still waits, oldest first, whether or not it has been read."""
        return tuple(pending for pending in self._is_read if pending.open)

    async def get(self) -> QueuedRequest:
        """The next request that still waits."""
        while True:
            for pending, is_read in self._is_read.items():
                if pending.open and not is_read:
                    self._is_read[pending] = True
                    return pending
            self._arrival.clear()
            await self._arrival.wait()

    def __aiter__(self) -> "ApprovalQueue":
        return self

    async def __anext__(self) -> QueuedRequest:
        return await self.get()

    async def __call__(self, request: ApprovalRequest) -> Approval:
        pending = QueuedRequest(request)
        self._is_read[pending] = False
        self._arrival.set()
        try:
            async with asyncio.timeout(self.timeout):
                return await pending._answer
        except TimeoutError:
            return Approval(False, message=f"the request timed out: nobody answered within {self.timeout:g} s")
        finally:
            del self._is_read[pending]
