# shellcheck shell=sh
# Threads, fibers, a fork, a socket and the collector.
ruby -rjson -rdigest -rsocket -rtimeout <<'END'
ours, theirs = UNIXSocket.pair
child = fork { theirs.puts JSON.generate((1..200_000).map(&:to_s).group_by(&:size).transform_values(&:size)) }
puts JSON.parse(ours.gets)["5"], Process.wait2(child)[1].exitstatus
puts 4.times.map { |n| Thread.new { Enumerator.produce(n, &:succ).lazy.select(&:even?).first(10_000).sum } }.sum(&:value)
puts Digest::MD5.hexdigest("abc")
def deeper = deeper + 1
begin; deeper; rescue SystemStackError => error; puts error.class; end
begin; Timeout.timeout(0.05) { loop {} }; rescue Timeout::Error => error; puts error.class; end
END
