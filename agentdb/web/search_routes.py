"""Look through all that the file holds, and offer the names that a list can be narrowed to."""

from agentdb.base.records import Json
from agentdb.custody.holdings import holdings_of
from agentdb.observe import listings
from agentdb.web import list_routes
from agentdb.web.list_routes import Holders, filters_of, paging_of
from agentdb.web.request import ApiCall

_ENTRIES, _CHOICES = 50, 200
_LISTS = (
    *(list_routes.runs, list_routes.decisions, list_routes.memory),
    *(list_routes.messages, list_routes.documents),
)


def search(request: ApiCall) -> Json:
    """The start of each list, and of the entries of every kind."""
    filters = filters_of(request)
    is_wide = not filters.user  # a user's own entries are quicker to read than the whole file
    holders = (
        listings.holders_of(request.journal, filters.words) if filters.words and is_wide else None
    )
    return {route.__name__: route(request, holders) for route in (*_LISTS, holdings)}


def holdings(request: ApiCall, holders: Holders = None) -> Json:
    equal = {name: request.query.get(name) for name in ("kind", "state")}
    return holdings_of(
        request.journal,
        filters_of(request, holders=holders, equal=equal),
        request.attached,
        is_abandoned=request.is_abandoned,
        **paging_of(request, _ENTRIES),
    )._asdict()


def choices(request: ApiCall) -> Json:
    """The first of the users' or the agents' names that hold what has been typed."""
    journal, typed = request.journal, request.query.get("typed", "").casefold()
    is_user = request.required("of") == "user"
    names = journal.users.names() if is_user else listings.agent_names(journal)
    names = sorted((name for name in names if typed in name.casefold()), key=str.casefold)
    return {"names": names[:_CHOICES], "total": len(names)}
