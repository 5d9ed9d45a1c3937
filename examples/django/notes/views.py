from django.http import FileResponse, HttpResponse, HttpResponseForbidden
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.csrf import csrf_exempt

from carlos.app import occurrence
from notes.models import Note


def index(request):
    if request.method == "POST":
        Note.objects.create(text=request.POST.get("text", ""), file=request.FILES.get("file"))
        return redirect("/")
    return render(request, "notes/index.html", {"notes": Note.objects.all()})


def download(request, number):
    note = get_object_or_404(Note.objects.exclude(file=""), pk=number)
    return FileResponse(note.file.open(), as_attachment=True)


@csrf_exempt  # a tick has no CSRF token; its bearer token is the proof
def digest(request):
    if (at := occurrence(request.headers)) is None:
        return HttpResponseForbidden()
    # A tick may be delivered twice, and then it is for the same instant.
    Note.objects.get_or_create(text=f"digest of {at:%Y-%m-%d %H:%M:%S}")
    return HttpResponse()
