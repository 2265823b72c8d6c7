"""MetaLP: nonparametric screening of mixed data, by LP statistics and confidence distributions.

After Bruce, Li, Yang and Mukhopadhyay, "Nonparametric Distributed Learning Architecture" (2016).
Names are imported on first use, so that importing one submodule does not import SciPy.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metalp.analysis.inference import Score
    from metalp.analysis.result import Variable
    from metalp.api import lp_scores, screen
    from metalp.errors import ClusterError, InputError
    from metalp.execution.local import screen_source
    from metalp.federated.combine import combine_summaries
    from metalp.federated.summarize import summarize
    from metalp.screening import Screening
    from metalp.selector import MetaLPSelector as MetaLPSelector
    from metalp.settings import Settings
    from metalp.statistics.confidence_distributions import (
        ConfidenceDistribution,
        LocationScale,
        combine,
    )
    from metalp.statistics.meta_analysis import meta_analyze

__all__ = [
    "ClusterError",
    "ConfidenceDistribution",
    "InputError",
    "LocationScale",
    "Score",
    "Screening",
    "Settings",
    "Variable",
    "combine",
    "combine_summaries",
    "lp_scores",
    "meta_analyze",
    "screen",
    "screen_source",
    "summarize",
]
# `help` and `import *` load every listed name, and scikit-learn is optional.
if find_spec("sklearn"):
    __all__ += ["MetaLPSelector"]

_NAMES_BY_MODULE = {
    "statistics.confidence_distributions": ("ConfidenceDistribution", "LocationScale", "combine"),
    "execution.local": ("screen_source",),
    "errors": ("ClusterError", "InputError"),
    "analysis.inference": ("Score",),
    "api": ("lp_scores", "screen"),
    "statistics.meta_analysis": ("meta_analyze",),
    "federated.combine": ("combine_summaries",),
    "analysis.result": ("Variable",),
    "screening": ("Screening",),
    "selector": ("MetaLPSelector",),
    "settings": ("Settings",),
    "federated.summarize": ("summarize",),
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute name

    def __getattr__(name: str) -> Any:
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module_name}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
