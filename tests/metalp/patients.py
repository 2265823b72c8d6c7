"""A made-up clinic's table, in which each patient has several rows."""

import numpy as np
import pandas as pd

PATIENT_COUNT, ROWS_PER_PATIENT = 60, 6


def make_patient_table(seed=0):
    """Patient 0 is the only one with the diagnosis "kuru"."""
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(PATIENT_COUNT), ROWS_PER_PATIENT)
    diagnoses = np.where(patients == 0, "kuru", np.array(["asthma", "flu", "gout"])[patients % 3])
    return pd.DataFrame(
        {
            "email": [f"patient{index}@example.org" for index in patients],
            "phone": 5_550_100 + 37 * patients,
            "sex": np.where(patients % 2, "female", "male"),
            "diagnosis": diagnoses,
            "dose": rng.gamma(9, 5, len(patients)),
            "recovered": (rng.random(len(patients)) < 0.2 + 0.6 * (diagnoses == "flu")).astype(int),
        }
    )
