"""The result types of the public functions, for type annotations. Importing this module imports FiftyOne."""

from fiftyone_dualmem.annotation.contact_sheets import ContactSheets
from fiftyone_dualmem.annotation.handoff import HandOffResult
from fiftyone_dualmem.annotation.take_back import TakeBackResult
from fiftyone_dualmem.detection.inference import DetectionResult
from fiftyone_dualmem.detection.trainer import TrainingResult
from fiftyone_dualmem.discovery.api.discover import DiscoveryResult
from fiftyone_dualmem.evaluation.api.recalibrate import RecalibrationResult
from fiftyone_dualmem.evaluation.api.snapshot import Snapshot
from fiftyone_dualmem.evaluation.reports.comparison import Comparison
from fiftyone_dualmem.evaluation.reports.diagnosis import Diagnosis
from fiftyone_dualmem.evaluation.reports.explanation import Explanation
from fiftyone_dualmem.evaluation.reports.methods import MethodComparison
from fiftyone_dualmem.evaluation.reports.open_world import OpenWorldResult
from fiftyone_dualmem.evaluation.reports.report import Report
from fiftyone_dualmem.filtering.api.export import ExportResult
from fiftyone_dualmem.filtering.results import ApplyResult, Decomposition, EmbeddingResult
from fiftyone_dualmem.importers.results import ImportFilesResult, ImportResult
from fiftyone_dualmem.review.api.audit import AuditResult
from fiftyone_dualmem.review.api.finish import FinishResult
from fiftyone_dualmem.runs.manage import RunList
from fiftyone_dualmem.runs.overview import Overview
from fiftyone_dualmem.training_data.api.bulk import BulkAcceptResult
from fiftyone_dualmem.training_data.api.check import Check
from fiftyone_dualmem.training_data.api.promotion import PromotionResult
from fiftyone_dualmem.training_data.api.training_set import TrainingSet

__all__ = [
    "ApplyResult",
    "AuditResult",
    "BulkAcceptResult",
    "Check",
    "Comparison",
    "ContactSheets",
    "Decomposition",
    "DetectionResult",
    "Diagnosis",
    "DiscoveryResult",
    "EmbeddingResult",
    "Explanation",
    "ExportResult",
    "FinishResult",
    "HandOffResult",
    "ImportFilesResult",
    "ImportResult",
    "MethodComparison",
    "OpenWorldResult",
    "Overview",
    "PromotionResult",
    "RecalibrationResult",
    "Report",
    "RunList",
    "Snapshot",
    "TakeBackResult",
    "TrainingResult",
    "TrainingSet",
]
