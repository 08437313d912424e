"""Write each method's predictor as a folder that needs nothing else from the study."""

import shutil

from sigmahat.evaluate.calibration import Calibrated
from sigmahat.models.sources import locate
from sigmahat.pipeline.code_keys import PACKAGE, code_files
from sigmahat.pipeline.compute import claimed_device
from sigmahat.pipeline.materials import Materials
from sigmahat.pipeline.methods import StoredMethods
from sigmahat.pipeline.mlflow_models import export
from sigmahat.pipeline.plan import Plan
from sigmahat.pipeline.planning import exported_methods
from sigmahat.serving.exported import Exported
from sigmahat.serving.folder import MANIFEST


def run(plan: Plan) -> None:
    study, source = plan.study, plan.study.model.source
    code = sorted(f for f in code_files(locate(source)[0]) if not f.is_relative_to(PACKAGE))
    with claimed_device(study.compute) as device:
        materials = Materials.of(plan, device)
        methods, splits = StoredMethods(plan, materials), materials.splits
        outputs = splits.outputs(study.likelihood)
        model = {"source": source, "options": study.model.options, "outputs": outputs}
        for name, method in exported_methods(study).items():
            folder = plan.folder / "predictors" / name
            if method:
                predictor = methods[method]
                if methods.can_calibrate:
                    predictor = Calibrated(predictor, methods.calibration(predictor))
                export(Exported(predictor, splits.encoder, model), folder, code)
            elif (folder / MANIFEST).exists():  # from other settings, and would pass for these
                shutil.rmtree(folder)
