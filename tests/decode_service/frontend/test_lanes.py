import threading

from decode_service.frontend.lanes import SMALL_WORK, Lane, ThreadLane


async def test_only_small_work_runs_on_the_event_loop():
    lane = Lane(ThreadLane(1), SMALL_WORK)
    assert await lane.run(threading.get_ident) == threading.get_ident()
    assert await lane.with_more(1).run(threading.get_ident) != threading.get_ident()
