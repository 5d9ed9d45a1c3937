import subprocess

import pytest

from carlos.model.crontab import BadLines, parse_crontab
from carlos.model.errors import BadInput

CRONTAB = r"""
# m h dom mon dow command
SHELL=/bin/sh
MAILTO=""
LEVEL = "very quiet"
*/5 * * * *	cd /srv/shop && /srv/env/bin/python manage.py clearsessions >> /var/log/s 2>&1
CRON_TZ=Europe/Paris
@daily  ./bin/Backup_DB.sh "$(date +\%F)" # nightly
0 9 * * mon-fri flock -n /tmp/a.lock npm run digest
0 18 * * * npm run digest
30 7 1 1 * mail ada%Dear Ada,%100\% done%
"""


def test_a_crontab_as_people_keep_it():
    crontab = parse_crontab(CRONTAB, "crontab", "Asia/Tokyo")
    found = crontab.schedules
    assert list(found) == ["clearsessions", "backup-db", "digest", "digest-2", "mail"]
    assert [one["tz"] for one in found.values()] == ["Asia/Tokyo", *["Europe/Paris"] * 4]
    assert found["backup-db"] == {
        "command": './bin/Backup_DB.sh "$(date +%F)" # nightly',
        "env": {"LEVEL": "very quiet"},
        "cron": "@daily",
        "tz": "Europe/Paris",
    }
    assert found["mail"]["command"] == "exec <<< 'Dear Ada,\n100% done'; mail ada"
    assert "line 6 of crontab: the command uses the old machine's /srv/shop" in crontab.warnings[2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("@reboot ./start", "@reboot has no time"),
        ("61 * * * * x", "bad cron line"),
        ("* * * * x", "neither NAME=VALUE nor a job"),
        ("0 0 * * * * x", "a sixth field"),
        ("0 0 * * * root x", "looks like a user"),
        ("0 0 * * * x > $(date +%F).log", r"write \\% in its place"),
        ("0 0 * * * echo 'a", "not closed"),
        ("0 0 * * *\xa0x", "no-break space"),
        ("CRON_TZ=Mars/Base", "unknown time zone"),
        ("CARLOS_DB=x", "are the box's"),
    ],
)
def test_a_line_that_cannot_be_taken_is_named_with_its_cause(line, cause):
    with pytest.raises(BadInput, match=f"^line 2 of crontab: .*{cause}"):
        parse_crontab(f"@daily fine\n{line}", "crontab", None)


def test_every_bad_line_is_named():
    with pytest.raises(BadLines) as bad:
        parse_crontab("@reboot x\n@daily fine\n61 * * * * x", "jobs", None)
    assert [error.message[:6] for error in bad.value.errors] == ["line 1", "line 3"]


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("cd $APP && ./venv/bin/python x.py", "machine's /srv/shop and ./venv/bin/python;"),
        ("source .venv/bin/activate; x", "machine's .venv/bin/activate;"),
        ("cd ~/shop && x >> $HOME/x.log", "machine's ~/shop and $HOME/x.log;"),
        ("/usr/bin/python3 x.py", "does not have the app's packages"),
        ("/usr/bin/curl -fsS https://shop.example/cron.php", "counts as a visit"),
        ("python x.py data/a $TMPDIR/tmp >/dev/null && curl https://ping.example/app", None),
    ],
)
def test_what_belongs_to_the_old_machine_is_warned_of(command, warning):
    warnings = parse_crontab(f"APP=/srv/shop\n@daily {command}", "jobs", None).warnings
    assert [warning in one for one in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -m shop.tasks", "shop-tasks"),
        ("php artisan schedule:run", "schedule-run"),
        ("bundle exec rake db:clean", "db-clean"),
        ("python3.12 jobs/report.py", "report"),
    ],
)
def test_a_job_is_named_for_what_it_does(command, name):
    assert list(parse_crontab(f"@daily {command}", "jobs", None).schedules) == [name]


def test_a_percent_sign_in_a_comment_does_not_break_the_command():
    (job,) = parse_crontab("@daily cat # at 90% full", "crontab", None).schedules.values()
    assert subprocess.check_output(["bash", "-c", job["command"]], text=True) == " full\n"
