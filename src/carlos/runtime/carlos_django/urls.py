"""The project's own URLs, and after them the uploads that it would serve in development."""

from __future__ import annotations

import inspect
import posixpath
import re
from importlib import import_module
from typing import Any

from django.conf import settings
from django.http import Http404
from django.urls import re_path
from django.views.static import serve

# Wagtail checks who may see a document, in a view of its own, so only its images are public.
_WAGTAILS_IMAGES = ("images/", "original_images/", "avatar_images/")
_PASSIVE = re.compile(r"image/(?!svg)|video/|audio/|application/pdf")
# With a view or a subfolder of its own choice, a project does not mean all uploads to be public.
_SERVES_ALL = re.compile(r"static\([\w.]*MEDIA_URL,document_root=[\w.]*MEDIA_ROOT,?\)")

_project = import_module(settings.PROJECT_URLCONF)


def __getattr__(name: str) -> Any:
    return getattr(_project, name)  # such as handler404


def _serve_upload(request: Any, path: str) -> Any:
    is_wagtail = {"wagtail", "wagtail.core"} & set(settings.INSTALLED_APPS)
    if is_wagtail and not posixpath.normpath(path).startswith(_WAGTAILS_IMAGES):
        raise Http404
    response = serve(request, path, settings.MEDIA_ROOT)
    response["X-Content-Type-Options"] = "nosniff"
    if not _PASSIVE.match(response.get("Content-Type", "")):
        response["Content-Security-Policy"] = "sandbox"  # an upload must run no script as the site
    return response


urlpatterns = list(_project.urlpatterns)
_source = re.sub(r"#.*|\s", "", inspect.getsource(_project))
if re.fullmatch(r"/[^/].*/", settings.MEDIA_URL) and _SERVES_ALL.search(_source):
    urlpatterns.append(
        re_path(rf"^{re.escape(settings.MEDIA_URL[1:])}(?P<path>.+)$", _serve_upload)
    )
