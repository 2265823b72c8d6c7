"""Time slots on a medium where simultaneous labels collide. Elsewhere timers stay unchanged."""

from fusion_center.access.context import RoundContext
from fusion_center.access.plan import TransmissionPlan, to_microseconds
from protocol.delay_laws import Pacing


def list_likely_senders(plan: TransmissionPlan, radius: float) -> list[int]:
    """Return the indices of the candidates that are estimated to be inside, nearest first."""
    estimates = {index: interval.estimate for index, interval in plan.candidates.items()}
    return sorted((i for i in estimates if estimates[i] <= radius), key=estimates.__getitem__)


def allocate_slots(
    pacing: Pacing, plan: TransmissionPlan, context: RoundContext, tie_count: int
) -> Pacing:
    """Reserve a slot for each likely sender inside the start radius, and space out the others."""
    timing, k = context.timing, context.k
    if not timing.slot_s:
        return pacing
    order = tuple(list_likely_senders(plan, pacing.start)[:k])
    unreserved_count = max(k - len(order), plan.unmapped_fraction * k)
    tie_spread_us = to_microseconds(tie_count * timing.spacing_s) if tie_count > 1 else 0
    return pacing._replace(
        spread_us=max(pacing.spread_us, tie_spread_us),
        slot_us=to_microseconds(timing.slot_s),
        order=order,
        inner_us=to_microseconds(unreserved_count * timing.spacing_s),
    )
