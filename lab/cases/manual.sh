# Runs the sh blocks of the README and of the command's page as written, natively, where the default ports are free.
on_host 'rm -rf clone; git clone -q "$LAB_SOURCE" clone'
for page in README.md docs/cli.md; do
  # CI has just run the tests.
  on_host "sed -n '/^\`\`\`sh\$/,/^\`\`\`\$/p' clone/$page | grep -v -e '^\`\`\`' -e '^go test' >commands; cat commands"
  (($(wc -l </lab/commands) >= 4))
  on_host 'export GOBIN=$PWD/installed XDG_STATE_HOME=$PWD/state; PATH=$GOBIN:$PATH; cd clone && bash -e ../commands >../manual.log 2>&1 || { cat ../manual.log; false; }'
  passed "the commands in $page"
done
