"""Nodes give the answer of `groups` on the designs that need the default corrections."""

import msgpack
import numpy as np
import pandas as pd
import pytest

import metalp
from metalp import Settings, combine_summaries, summarize
from tests.metalp import reference_implementation as reference


def screen_on_nodes(frame, min_count=1, share_labels=("x", "y"), **options):
    settings = Settings("y", ("x",), by="site", **options)
    summaries = {
        site: summarize(rows, settings, min_count, share_labels=share_labels)
        for site, rows in frame.groupby("site")
    }
    return combine_summaries(msgpack.unpackb(msgpack.packb(summaries)), settings)


def make_table(design):
    rng = np.random.default_rng(0)
    sizes = {
        "rare class": [20] * 60,
        "rare flag and class": [10] * 80,
        "rare of three classes": [12] * 40,
        "categories in small groups": [12] * 40,
        "unequal sizes": [600] * 3 + [6] * 40,
    }.get(design, [300] * 10)
    sites = np.repeat(np.arange(len(sizes)), sizes)
    noise, uniform = rng.normal(size=len(sites)), rng.random(len(sites))
    visitors = np.arange(len(sites)) // np.where(np.arange(len(sites)) % 300 < 150, 150, 2)
    x, y = {
        "narrow class": (np.where(uniform < 0.1, 2 + 0.3 * noise, noise), uniform < 0.1),
        "middle class": (noise + 3 * (np.floor(3 * uniform) == 1), np.floor(3 * uniform)),
        "spread of target": (uniform < 0.5, noise * (1 + 9 * (uniform < 0.5))),
        "square": (noise**2, noise),
        "opposite effects": (noise + 2 * (uniform < 0.5) * (-1) ** sites, uniform < 0.5),
        "rare class": (noise + (uniform < 0.05), uniform < 0.05),
        "rare flag and class": (noise + 2 * (uniform < 0.1) > 1.5, uniform < 0.1),
        "rare of three classes": (
            noise + (uniform < 0.1),
            np.where(uniform < 0.1, "a", np.where(uniform < 0.25, "b", "c")),
        ),
        "categories in small groups": (
            np.digitize(noise + (uniform < 0.1), [1, 2]).astype(str),
            uniform < 0.1,
        ),
        "unequal sizes": (noise, noise + rng.normal(size=len(sites))),
        "missingness": (np.where(uniform < 0.3, np.nan, noise), uniform < 0.3),
        "categories": (np.digitize(noise + (uniform < 0.3), [-1, 0, 1]).astype(str), uniform < 0.3),
        "unequal clusters": (noise + uniform, uniform),
    }[design]
    labels = np.char.zfill(sites.astype(str), 3)
    return pd.DataFrame({"x": x, "y": y, "site": labels, "visitor": 10**6 * sites + visitors})


@pytest.mark.parametrize(
    "design",
    [
        "narrow class",
        "middle class",
        "spread of target",
        "square",
        "opposite effects",
        "rare class",
        "rare flag and class",
        "rare of three classes",
        "categories in small groups",
        "unequal sizes",
        "missingness",
        "categories",
        "unequal clusters",
    ],
)
def test_nodes_agree_with_groups(design):
    frame, cluster = make_table(design), "visitor" if "clusters" in design else None
    (actual,) = screen_on_nodes(frame, cluster=cluster).to_dict()["variables"]
    result = metalp.screen(frame, "y", "site", features=["x"], clusters=cluster)
    (expected,) = result.to_dict()["variables"]
    for key in ("n", "effect", "selected", "test", "lp"):
        reference.assert_close(actual[key], expected[key], 1e-7)
    assert actual["p"] == pytest.approx(expected["p"], rel=1e-5, abs=0)
    assert actual["selected"]
    # The center has no rows from which to judge spread beside a shift, or to name a number.
    if design not in ("narrow class", "middle class"):
        assert actual["differs"] == expected["differs"]


@pytest.mark.parametrize(("level_count", "share_labels"), [(3000, []), (3000, ["x"]), (300, ["x"])])
def test_a_category_with_many_levels_has_the_effect_of_all_of_them(level_count, share_labels):
    rng = np.random.default_rng(1)
    levels = rng.integers(level_count, size=45_000)
    y = 0.73**0.5 * rng.normal(size=level_count)[levels] + rng.normal(0, 0.27**0.5, len(levels))
    frame = pd.DataFrame({"x": levels.astype(str), "y": y, "site": rng.choice(list("abc"), len(y))})
    variable = screen_on_nodes(frame, 5, share_labels, m=1)["x"]
    # Two rows of one level are normal with a correlation of 0.73.
    assert variable.effect == pytest.approx(6 / np.pi * np.arcsin(0.73 / 2), abs=0.04)
    assert variable.selected
