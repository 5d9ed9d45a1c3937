"""One project's variables never go to another project's app just because that is the only one."""

from tests.e2e.box.test_accounts import Member
from tests.e2e.box.test_safe_defaults import site
from tests.support.box import refusal


def test_in_another_projects_folder_the_app_must_be_named(start_box):
    box = start_box()
    shop, blog, owner = site(box, "Shop"), site(box, "blog"), Member(box)
    owner.cli("env", "set", "--app", "shop", "NAME=first")
    owner.cli("env", "set", "NAME=shop", cwd=shop)
    (blog / ".env").write_text("NAME=blog")
    for command in (
        ["env", "import", ".env"],
        ["secrets", "set", "NAME"],
        ["env", "unset", "NAME"],
    ):
        assert "this folder is 'blog'" in refusal(owner.try_cli(*command, cwd=blog, input="blog"))
    assert [row["value"] for row in box.json("env", "list")] == ["shop"]

    owner.cli("env", "set", "--app", "shop", "NAME=named", cwd=blog)
    Member(box, "--app", "shop").cli("env", "set", "OTHER=token", cwd=blog)
    assert [row["value"] for row in box.json("env", "list")] == ["named", "token"]
