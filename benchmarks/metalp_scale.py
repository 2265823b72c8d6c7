"""Wall time and peak memory of `nearfirst screen` on 1 and 10 million rows by 50 columns.

python benchmarks/metalp_scale.py write DIRECTORY   # 4 GB of CSV and Parquet
python benchmarks/metalp_scale.py time DIRECTORY [parquet|csv] [options of nearfirst screen]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MILLIONS = (1, 10)
CHUNK_ROWS = 500_000
COMMAND = [str(Path(sys.executable).with_name("nearfirst")), "screen"]


def write(directory: Path, suffix: str) -> None:
    import pyarrow as pa
    from metalp_tables import hotel_searches
    from pyarrow import csv, parquet

    def make_chunk(index: int) -> pa.Table:
        columns = hotel_searches(CHUNK_ROWS, seed=index)
        return pa.table({name: pa.array(x, from_pandas=True) for name, x in columns.items()})

    directory.mkdir(parents=True, exist_ok=True)
    open_writer = csv.CSVWriter if suffix == "csv" else parquet.ParquetWriter
    for millions in MILLIONS:
        with open_writer(str(directory / f"{millions}.{suffix}"), make_chunk(0).schema) as writer:
            for index in range(millions * 1_000_000 // CHUNK_ROWS):
                writer.write_table(make_chunk(index))


def measure_screening(path: Path, options: list[str]) -> float:
    codes = ",".join(f"country_{index}" for index in range(9, 50, 10))
    command = [*COMMAND, str(path), "--target", "booked", "--categorical", codes, "--json"]
    start = time.perf_counter()
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    print(
        f"{path.name:<11} {path.stat().st_size / 1e9:.2f} GB, {result['rows']:>10,} rows: "
        f"{seconds:5.1f} s, {usage.ru_utime + usage.ru_stime:5.1f} s of CPU, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB resident, "
        f"{sum(v['selected'] for v in result['variables'])} selected"
    )
    return seconds


if __name__ == "__main__":
    action, directory, *rest = sys.argv[1:]
    for suffix in rest[:1] or ["parquet", "csv"]:
        if action == "write":
            write(Path(directory), suffix)
        else:
            small, large = (
                measure_screening(Path(directory, f"{m}.{suffix}"), rest[1:]) for m in MILLIONS
            )
            print(f"ten times the rows took {large / small:.1f} times as long")
