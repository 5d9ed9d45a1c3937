from django.contrib import admin
from django.urls import path

from notes import views

urlpatterns = [
    path("", views.index),
    path("notes/<int:number>/file", views.download),
    path("jobs/digest", views.digest),
    path("admin/", admin.site.urls),
]
