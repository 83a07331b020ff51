import ocsvm_contrastive as oc
from studies.paper import table

with oc.plain_errors():  # for torchrun
    table.main()
