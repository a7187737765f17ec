"""The defaults and limits that the SDK, the forms and the command line share."""

DEFAULT_KEY = "dualmem"
PRED_FIELD = "predictions"
GT_FIELD = "ground_truth"
KNOWN_FIELD = "known_predictions"  # the field in which the command line stores a closed-set detector's boxes
HOLD_OUT = 0.25  # fraction of the labeled images that is held out if the user names no calibration set
QUEUE_SIZE = 200
MAX_QUEUE_SIZE = 5000
MAX_SELECTED_BOXES = 20_000  # the App sends the ids of the selected boxes with every request
AUDIT_SIZE = 150
LABEL_FIELD = "next_task"
CHECKED_BOXES = 60
CHECKED_IMAGES = 20
MAX_MISSING_RATE = 0.2  # maximum missing-label rate of a class in a training set
VALIDATION_FRACTION = 0.2
MIN_KNOWN_CONFIDENCE = 0.3  # a known-class box with at least this confidence excludes the proposals that it matches
