"""Metrics that any supervised experiment can switch on."""

NAMES = {
    "metric": {
        "reject-curves": ".reject:RejectCurves",
        "smooth-ece": ".calibration:SmoothECE",
        "fairness": ".fairness:Fairness",
    },
}
