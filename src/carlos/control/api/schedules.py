"""Routes for schedules and the timers that they put on each instance."""

from fastapi import APIRouter

from carlos.control.api.inputs import PAGE, Box, Limit, Who
from carlos.control.context import Listing
from carlos.control.operations import forecasts, schedules
from carlos.control.operations.schedules import RecordedSchedule, ScheduleSettings, TimerRow
from carlos.model.forecast import Outlook

router = APIRouter()


@router.get("/apps/{app}/timers")
async def list_timers(
    box: Box, who: Who, app: str, after: str = "", limit: Limit = PAGE
) -> Listing[TimerRow]:
    return await schedules.list_timers(box, who, app, after, limit)


@router.put("/apps/{app}/schedules/{name}")
async def set_schedule(
    box: Box, who: Who, app: str, name: str, settings: ScheduleSettings
) -> RecordedSchedule:
    return await schedules.set_schedule(box, who, app, name, settings)


@router.delete("/apps/{app}/schedules/{name}", status_code=204)
async def remove_schedule(box: Box, who: Who, app: str, name: str) -> None:
    await schedules.remove_schedule(box, who, app, name)


@router.post("/apps/{app}/schedules/{name}/run", status_code=202)
async def request_run(
    box: Box, who: Who, app: str, name: str, host: str | None = None
) -> Listing[str]:
    return await schedules.request_run(box, who, app, name, host)


@router.get("/apps/{app}/forecast")
async def forecast(box: Box, who: Who, app: str, host: str | None = None) -> Outlook:
    return await forecasts.forecast_app(box, who, app, host)
