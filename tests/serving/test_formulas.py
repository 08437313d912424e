import io

import pandas as pd

from sigmahat.report.tables import as_csv
from sigmahat.serving.outputs import write_table

TEXTS = ["=1+1", "@sum", "-a", "+1+1", " =1", "-1.5", "plain"]
HARMLESS = ["'=1+1", "'@sum", "'-a", "'+1+1", "' =1", "-1.5", "plain"]


def test_predictions_and_a_reports_tables_hold_no_formula(tmp_path):
    frame = pd.DataFrame({"column": TEXTS, "value": TEXTS})
    write_table(path := tmp_path / "out.csv", [frame])
    for file in (path, io.StringIO(as_csv(frame))):
        assert pd.read_csv(file).to_dict("list") == {"column": HARMLESS, "value": HARMLESS}


def test_a_files_name_still_leads_to_it():
    assert as_csv(pd.DataFrame({"data": ["=a.csv"]})).split() == ["data", "./=a.csv"]
