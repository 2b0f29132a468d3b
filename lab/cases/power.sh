# Power cuts, failed syncs and stalls under real files, on every protocol: ext4 on a device that can fail.
# packages: dmsetup
# tests: ./torture
modprobe -a ext4 dm_mod
modprobe brd rd_nr=1 rd_size=131072
sysctl -q vm.dirty_writeback_centisecs=0 # only a sync writes back
expect_warning 'Duplicate IMA measurements|Aborting journal on device dm-0|dm-0.: (shut down requested|ext4_end_bio)|Buffer I.O error on dev(ice)? dm-0'
torture.test -scratch /dev/ram0 -test.v -test.timeout 5m -test.run 'RealFile|FrozenFileSystem' | tee /lab/torture.log
[[ $(grep -c '^--- PASS' /lab/torture.log) == 3 ]]
passed "nothing that was synced is lost, a failed sync is never hidden, and a stall stays with its files"
