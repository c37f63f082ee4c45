import dagster as dg


class SensorRunner:
    """Evaluates one sensor tick by tick, and executes each request as Dagster's daemon would."""

    def __init__(self, dagster, sensor):
        self._dagster, self._sensor, self._cursor = dagster, sensor, None
        self.loaded_definitions = None
        """If set, ticks use these definitions, like a code location that has not been reloaded."""

    def evaluate_tick(self):
        definitions = self.loaded_definitions or self._dagster.build_definitions()
        context = dg.build_sensor_context(self._dagster.instance, self._cursor, definitions=definitions)
        tick = definitions.resolve_sensor_def(self._sensor).evaluate_tick(context)
        self._cursor = tick.cursor
        return tick.run_requests

    def run_tick(self):
        """Execute the requests of one tick whose run key is new, and return their count."""
        used_keys = {run.tags.get("dagster/run_key") for run in self._dagster.get_runs()} - {None}
        requests = [request for request in self.evaluate_tick() if request.run_key not in used_keys]
        for request in requests:
            job = self._dagster.build_definitions().resolve_job_def(request.job_name or "pipeline")
            job = job.get_subset(
                asset_selection=None if request.asset_selection is None else set(request.asset_selection),
                asset_check_selection=None if request.asset_check_keys is None else set(request.asset_check_keys),
            )
            tags = self._build_tags(request)
            job.execute_in_process(request.run_config, self._dagster.instance, raise_on_error=False, tags=tags)
        return len(requests)

    def run_ticks(self, count):
        return [self.run_tick() for _ in range(count)]

    def crash_tick(self):
        """Record a run that failed before its first step for each request of one tick, and return their count."""
        requests = self.evaluate_tick()
        for request in requests:
            run = dg.DagsterRun("pipeline", tags=self._build_tags(request), status=dg.DagsterRunStatus.FAILURE)
            self._dagster.instance.add_run(run)
        return len(requests)

    def _build_tags(self, request):
        run_key_tag = {"dagster/run_key": request.run_key} if request.run_key else {}
        return {**request.tags, "dagster/sensor_name": self._sensor, **run_key_tag}
