from llm_conformance.harness.search.sources import Generated as Generated
from llm_conformance.harness.search.sources import Given as Given
from llm_conformance.harness.search.sources import Sequences as Sequences
from llm_conformance.harness.search.sources import Source as Source
from llm_conformance.harness.search.sources import Sweep as Sweep
from llm_conformance.harness.search.sources import cut as cut
