import struct

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from tformer.runs.tensorboard import Board


def test_another_library_reads_the_events_and_agrees_on_their_checksums(tmp_path):
    Board(tmp_path, 200).add(70_000, {"train/é x": 0.25, "n" * 300: 7})
    [path], events = tmp_path.iterdir(), []
    data = path.read_bytes()
    while data:
        size, of_size = struct.unpack_from("<QI", data)
        event, of_event = struct.unpack_from(f"<{size}sI", data, 12)
        assert (of_size, of_event) == (masked_crc32c(data[:8]), masked_crc32c(event))
        events.append(Event.FromString(event))
        data = data[16 + size :]
    assert events[0].file_version == "brain.Event:2" and events[0].wall_time > 1e9
    assert (events[1].step, events[1].session_log.status) == (200, SessionLog.START)
    scalars = [(x.step, value.tag, value.simple_value) for x in events for value in x.summary.value]
    assert scalars == [(70_000, "train/é_x", 0.25), (70_000, "n" * 300, 7)]
