import sys

from tests.unit.simulation import play_many

schedules = int(sys.argv[1])
for event, times in sorted(play_many(range(schedules)).items()):
    print(f"{times:8} {event}")
print(f"{schedules} schedules kept every promise.")
