import pytest

from carlos.model.crontab import parse_crontab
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
    assert found["mail"]["command"] == "(mail ada) <<< 'Dear Ada,\n100% done'"
    assert "line 6 of crontab: the command will not find /srv/shop" in crontab.warnings[2]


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
