"""Verifies the contracts in soda/. Soda's CLI takes one contract per process, so this calls its API instead."""

import json
import time
from pathlib import Path

from soda_core.contracts import verify_contract_locally

if __name__ == "__main__":
    start_time, failed_row_counts = time.perf_counter(), {}
    for contract in Path("soda").glob("*.contract.yml"):
        session = verify_contract_locally(data_source_file_path="soda/source.yml", contract_file_path=str(contract))
        if session.has_errors:
            raise SystemExit(session.get_errors_str())
        for verification in session.contract_verification_results:
            failed_row_counts |= {
                result.check.name: int(result.threshold_value) for result in verification.check_results
            }
    print(json.dumps({"seconds": time.perf_counter() - start_time, "failed_row_counts": failed_row_counts}))
