from studies import flags
from studies.paper import table

flags.launch(table.main)
