"""Screen a table of hotel searches, first as a whole and then country by country.

Free parking looks good for bookings, but only because it is common where people book more.

    python examples/screen_table.py [FILE.csv]    # with a name, it also saves the table
"""

import sys

import numpy as np
import pyarrow as pa
from pyarrow import csv

import metalp

rng = np.random.default_rng(0)
rows = 100_000
country = rng.integers(12, size=rows)
booked = rng.random(rows) < 0.01 + 0.008 * country

# A pandas, Polars or Dask frame would do as well as this dictionary.
searches = {
    "search_id": np.arange(rows),
    "price": rng.lognormal(4.8 - 0.2 * booked, 0.6).round(2),
    "distance": rng.lognormal(6, 1.5 - 0.4 * booked),
    "nights": rng.geometric(0.4, rows),
    "device": np.where(rng.random(rows) < 0.5 - 0.1 * booked, "phone", "laptop"),
    "free_parking": rng.random(rows) < 0.1 + 0.06 * country,
    "booked": booked.astype(int),
}
if sys.argv[1:]:
    names = np.array(["AT", "BR", "CA", "DE", "ES", "FR", "GB", "IN", "JP", "MX", "NO", "US"])
    csv.write_csv(pa.table(searches | {"country": names[country]}), sys.argv[1])

for title, groups in (("Whole table", None), ("By country", country)):
    result = metalp.screen(searches, "booked", groups)
    print(f"\n{title}")
    for variable in result.variables:
        print(f"  {variable.name:<13} {variable.effect:.4f}  {variable.differs or 'not selected'}")
    print(*result.notes, sep="\n")

location = result["price"].lp[0].distribution
print("\nLP1 of price, 99% interval: {:.4f} to {:.4f}".format(*location.interval(0.99)))
