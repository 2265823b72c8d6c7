"""The delays of hosts and cables, which add to those of the emulated link."""

from dataclasses import dataclass

from protocol.links import Link

_INTERRUPT_LATENCY_S = 20e-6


@dataclass(frozen=True)
class HostTiming:
    """A broadcast reaches its first sensor after `down_s`, and the rest uniformly over a fan-out.

    The defaults resemble sensor processes that share one small machine. Stored sweep fingerprints
    depend on the order of the fields.
    """

    down_s: float = 250e-6
    fanout_s: float = 35e-6  # per recipient
    max_group_size: int | None = 200  # more recipients are served in concurrent groups
    # Successive queries scale their fan-out latency by these, which preserves autocorrelation.
    fanout_factors: tuple[float, ...] = (1.0, 0.85, 1.15, 0.9, 0.95, 1.35, 0.8, 1.0, 1.1, 0.9)
    up_s: float = 100e-6
    handling_s: float = 20e-6  # per label; the center handles them serially
    blocked_fraction: float = 0.0  # of a fan-out, in which a center on shared cores reads nothing

    @classmethod
    def from_link(cls, link: Link) -> "HostTiming":
        """A radio broadcast reaches all sensors at once, so only interrupt latency remains."""
        if not link.profile.is_wireless:
            return cls()
        return cls(
            down_s=_INTERRUPT_LATENCY_S,
            fanout_s=_INTERRUPT_LATENCY_S,
            max_group_size=1,
            fanout_factors=(1.0,),
            up_s=_INTERRUPT_LATENCY_S,
            handling_s=0.0,
        )

    def get_fanout_latency_s(self, recipient_count: int) -> float:
        return self.fanout_s * min(recipient_count, self.max_group_size or recipient_count)
