"""SuperPos-Prompt against plain prompt tuning, and with dropout in the frozen model."""

from _common import data_file
from _sms import best_rate, experiment_on, print_header, print_row

SUPERPOS = "adapter.name=superpos-prompt"
PLAIN = f"{SUPERPOS} adapter.superposed=0"

if path := data_file("sms-spam/sms-spam.csv.gz"):
    sms = experiment_on(path)
    print_header()
    print_row("Plain prompt tuning", sms, PLAIN, best_rate(sms, PLAIN))
    print_row("SuperPos-Prompt", sms, SUPERPOS, rate := best_rate(sms, SUPERPOS))
    print_row("The same, with dropout", sms, f"{SUPERPOS} adapter.base_dropout=true", rate)
    print_row("The head alone", sms, "adapter.name=head", best_rate(sms, "adapter.name=head"))
