"""The peer without privacy or hospitals: pandas's pyarrow reader, and scikit-learn."""

import pickle
import sys
from pathlib import Path

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

if __name__ == "__main__":
    action, records, model = sys.argv[1:]
    table = pd.read_csv(records, engine="pyarrow")
    features = table.drop(columns=["patient", "site", "died"])
    if action == "fit":
        pipeline = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
        Path(model).write_bytes(pickle.dumps(pipeline.fit(features, table["died"])))
    else:
        risks = pickle.loads(Path(model).read_bytes()).predict_proba(features)
        pd.DataFrame(risks, columns=["p_0", "p_1"]).to_csv("risks.csv", index=False)
